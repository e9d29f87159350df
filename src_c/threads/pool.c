/* A work-stealing pool that runs one job at a time.
 *
 * The caller splits the job's chunks into one range per thread, and starts on its own range. A
 * thread that finishes waits a moment, and then steals chunks from the far end of the other ranges.
 * So the caller only ever waits for chunks in progress, never for a worker to wake up.
 *
 * A worker may read the job only after it has claimed a chunk. That is safe because the caller
 * writes the job before the ranges, and cannot return while a chunk is unfinished. A worker that
 * arrives late finds the ranges empty, or filled by the next job, which it then helps with. */
#include "threads/pool.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "platform/cpu.h"
#include "threads/affinity.h"

/* Keeps what different threads write apart. CPUs prefetch 64-byte cache lines in pairs. */
#define OWN_CACHE_LINE _Alignas(128)

enum {
    /* Below this traffic per thread, handing work to a spinning worker costs more than it saves. */
    MIN_BYTES_PER_THREAD = 96 << 10,
    /* A sleeping worker takes tens of microseconds to wake, so an isolated job needs this much. */
    MIN_BYTES_TO_WAKE = 4 << 20,
    /* How long an idle worker spins: enough to bridge the Python code between two kernels. */
    SPIN_NS = 100000,
    /* How long an idle thread waits before it steals chunks, whose data is in another thread's
     * cache, and before it starts to yield its core. */
    STEAL_DELAY_NS = 5000,
    /* A yield that takes this long has run another thread, so the core is needed elsewhere. */
    CONTENDED_YIELD_NS = 20000,

    /* The pool backs off, which means that callers work alone, once threading has lost this much
     * time. It allows for the few wake-ups that a burst of small jobs needs before it gains. */
    MAX_LOSS_NS = 40000,
    /* Past gains count up to about a time slice, so that one preemption does not outweigh them. */
    MAX_GAIN_NS = 4000000,
    /* Backing off for this multiple of the time lost keeps the loss under 1%. */
    BACKOFF_FACTOR = 128,
    MAX_BACKOFF_NS = 200000000,
    /* Threading has a cost that a job's own timing misses: its small arrays move between caches.
     * We estimate it from the time taken to publish the job, which moves a few cache lines too. It
     * is 6 times higher between chiplets than within one. */
    TRANSFERS_PER_JOB = 10,
    MAX_TRANSFER_NS = 500,

    /* How often to look for a change in the caller's affinity mask, which takes a system call. */
    AFFINITY_CHECK_NS = 1000000,
    /* Tasks keep buffers on the stack, and musl's default is only 128 KiB. */
    STACK_BYTES = 2 << 20,
};

/* What the pool holds for each thread. Slot 0 is the caller's, and uses only `range`. */
typedef struct {
    /* The unclaimed chunks: the first in the low 32 bits, and the end in the high 32. */
    OWN_CACHE_LINE _Atomic uint64_t range;
    OWN_CACHE_LINE atomic_bool asleep;
    fdl_event *wakeup;
    fdl_thread thread;
    unsigned placement_version; /* Of the affinity mask that this worker has. */
} thread_slot;

static thread_slot slots[FDL_MAX_THREADS];

/* The job in progress, as the workers see it. */
static struct {
    OWN_CACHE_LINE atomic_uint number; /* Goes up by one with each job. */
    atomic_int threads;
    atomic_bool backwards;
    fdl_task task;
    void *context;
    uint64_t float_mode;
    OWN_CACHE_LINE atomic_size_t helped_chunks; /* Finished by workers, over all jobs. */
} current;

/* Only the caller that has set `in_use` may touch the other fields, or `placement`. */
static struct {
    OWN_CACHE_LINE atomic_bool in_use;
    int workers;
    int64_t last_job_end;
    int64_t net_gain; /* The time that threading has saved, less the time that it has lost. */
    int64_t backoff_end;
} pool;

/* Where the workers should run, and what that was worked out from. */
static struct {
    unsigned version; /* Goes up by one when `worker_cpus` is set. */
    int caller_cpu;
    int64_t next_check;
    fdl_cpu_set caller_mask, usable_cpus, worker_cpus;
} placement;

static atomic_int thread_limit = 1;

static int64_t at_most(int64_t value, int64_t limit) {
    return value < limit ? value : limit;
}

/* Running chunks: both callers and workers do this. */

static bool claim_chunk(thread_slot *slot, bool from_front, size_t *chunk) {
    uint64_t range = atomic_load_explicit(&slot->range, memory_order_relaxed);
    for (;;) {
        uint32_t first = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (first == end)
            return false;
        *chunk = from_front ? first : end - 1;
        uint64_t remaining = from_front ? range + 1 : range - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&slot->range, &range, remaining))
            return true;
    }
}

/* Runs as many of a slot's chunks as it can claim, and returns how many. */
static size_t run_slot(thread_slot *slot, bool is_own) {
    bool backwards = atomic_load_explicit(&current.backwards, memory_order_relaxed);
    bool from_front = is_own != backwards; /* A thief starts at the end that the owner does last. */
    size_t done = 0, chunk;
    while (claim_chunk(slot, from_front, &chunk)) {
        /* Round as the caller does, so that no result depends on which thread computes it. */
        if (done == 0 && cpu_float_mode() != current.float_mode)
            cpu_set_float_mode(current.float_mode);
        current.task(current.context, chunk);
        done++;
    }
    return done;
}

static size_t run_own_chunks(int index) {
    return run_slot(&slots[index], true);
}

static size_t steal_chunks(int index, int threads) {
    size_t done = 0;
    for (int step = 1; step < threads; step++)
        done += run_slot(&slots[(index + step) % threads], false);
    return done;
}

/* One turn of a spin loop that has been waiting for `waited` ns. Returns the time afterwards. */
static int64_t spin_once(int64_t waited) {
    if (waited < STEAL_DELAY_NS)
        cpu_relax();
    else
        fdl_os_yield();
    return fdl_os_now_ns();
}

/* Workers */

static bool has_new_job(int index, unsigned last_job) {
    return atomic_load(&current.number) != last_job && index < atomic_load(&current.threads);
}

static void report_finished(size_t chunks) {
    if (chunks)
        atomic_fetch_add(&current.helped_chunks, chunks);
}

/* Steals what is left of the last job while it waits for a new one. Returns whether one came. */
static bool spin_for_new_job(int index, int threads, unsigned last_job) {
    int64_t start = fdl_os_now_ns(), now = start;
    bool may_steal = index < threads;
    while (!has_new_job(index, last_job)) {
        if (may_steal && now - start >= STEAL_DELAY_NS) {
            report_finished(steal_chunks(index, threads));
            may_steal = false;
            now = fdl_os_now_ns();
            start = now - STEAL_DELAY_NS; /* The time spent on chunks was not spent waiting. */
        }
        int64_t later = spin_once(now - start);
        if (later - start > SPIN_NS || later - now > CONTENDED_YIELD_NS)
            return false;
        now = later;
    }
    return true;
}

static void sleep_until_woken(int index, unsigned last_job) {
    thread_slot *self = &slots[index];
    atomic_store(&self->asleep, true);
    if (has_new_job(index, last_job)) /* Its caller may have found us awake a moment ago. */
        atomic_store(&self->asleep, false);
    while (atomic_load(&self->asleep))
        fdl_os_wait_for_event(self->wakeup);
}

static void *worker_main(void *argument) {
    int index = (int)(intptr_t)argument;
    for (;;) {
        unsigned job_number = atomic_load(&current.number);
        int threads = atomic_load(&current.threads);
        if (index < threads)
            report_finished(run_own_chunks(index));
        if (!spin_for_new_job(index, threads, job_number))
            sleep_until_woken(index, job_number);
    }
    return NULL;
}

/* Callers */

/* A forked child has only the thread that forked, and that thread was not inside a job. */
static void forget_workers(void) {
    memset(slots, 0, (size_t)(pool.workers + 1) * sizeof *slots);
    memset(&pool, 0, sizeof pool);
    memset(&placement, 0, sizeof placement);
}

__attribute__((constructor)) static void register_fork_hook(void) {
    fdl_os_on_fork(NULL, forget_workers);
}

/* If the system refuses a thread, the job still gets done: the others steal its range. */
static void start_workers(int count) {
    while (pool.workers < count) {
        intptr_t index = pool.workers + 1;
        thread_slot *slot = &slots[index];
        if (!slot->wakeup)
            slot->wakeup = fdl_os_new_event();
        if (!slot->wakeup ||
            !fdl_os_start_thread(&slot->thread, worker_main, (void *)index, STACK_BYTES))
            return;
        pool.workers++;
    }
}

/* Workers may run on every usable CPU but the caller's. Linux tends to wake a thread on the CPU of
 * the thread that wakes it, where the two could only take turns. */
static void update_placement(int64_t now) {
    int cpu = fdl_os_current_cpu();
    bool caller_moved = cpu != placement.caller_cpu;
    if (!caller_moved && now < placement.next_check)
        return;
    placement.caller_cpu = cpu;
    placement.next_check = now + AFFINITY_CHECK_NS;

    fdl_cpu_set mask;
    if (!fdl_os_get_affinity(&mask))
        return;
    if (!fdl_cpu_set_equal(&mask, &placement.caller_mask)) {
        placement.caller_mask = mask;
        placement.usable_cpus = fdl_usable_cpus(&mask);
    } else if (!caller_moved) {
        return;
    }
    placement.worker_cpus = placement.usable_cpus;
    if (fdl_cpu_set_count(&placement.worker_cpus) > 1)
        fdl_cpu_set_remove(&placement.worker_cpus, cpu);
    placement.version++;
}

static void wake_worker(thread_slot *worker) {
    if (worker->placement_version != placement.version) {
        fdl_os_set_thread_affinity(worker->thread, &placement.worker_cpus);
        worker->placement_version = placement.version;
    }
    if (atomic_load(&worker->asleep)) {
        atomic_store(&worker->asleep, false);
        fdl_os_set_event(worker->wakeup);
    }
}

static void publish_job(const fdl_job *job, int threads) {
    current.task = job->task;
    current.context = job->context;
    atomic_store_explicit(&current.backwards, job->backwards, memory_order_relaxed);
    current.float_mode = cpu_float_mode();
    atomic_store_explicit(&current.threads, threads, memory_order_relaxed);
    for (int index = 0; index < threads; index++) {
        uint64_t first = job->chunks * index / threads;
        uint64_t end = job->chunks * (index + 1) / threads;
        atomic_store_explicit(&slots[index].range, end << 32 | first, memory_order_release);
    }
    atomic_fetch_add(&current.number, 1);
}

/* Backs off if threading has been losing time, as it does when the workers get no core. */
static void record_gain(int64_t gain, int64_t now) {
    pool.net_gain = at_most(pool.net_gain + gain, MAX_GAIN_NS);
    if (pool.net_gain < -MAX_LOSS_NS) {
        pool.backoff_end = now + at_most(-pool.net_gain * BACKOFF_FACTOR, MAX_BACKOFF_NS);
        pool.net_gain = 0;
    }
}

static void run_with_workers(const fdl_job *job, int threads, int64_t start) {
    size_t chunks = job->chunks;
    size_t helped_before = atomic_load(&current.helped_chunks);
    if (pool.workers < threads - 1)
        start_workers(threads - 1);
    publish_job(job, threads);
    int64_t cache_cost = TRANSFERS_PER_JOB * at_most(fdl_os_now_ns() - start, MAX_TRANSFER_NS);
    update_placement(start);
    for (int index = 1; index < threads && index <= pool.workers; index++)
        wake_worker(&slots[index]);

    int64_t work_start = fdl_os_now_ns();
    size_t done_here = run_own_chunks(0);
    int64_t now = fdl_os_now_ns();
    int64_t busy = now - work_start; /* The time that this thread has spent on chunks. */
    bool may_steal = true;
    while (atomic_load(&current.helped_chunks) - helped_before != chunks - done_here) {
        if (may_steal && now - work_start - busy >= STEAL_DELAY_NS) {
            done_here += steal_chunks(0, threads);
            may_steal = false;
            busy += fdl_os_now_ns() - now;
        }
        now = spin_once(now - work_start - busy);
    }

    /* Workers that come late scatter the data over caches, which slows the chunks timed here. */
    if (done_here > chunks - chunks / 4)
        cache_cost += busy / 8;
    int64_t elapsed = now - start;
    int64_t time_alone = done_here ? (int64_t)((double)busy * chunks / done_here) : elapsed;
    record_gain(time_alone - elapsed - cache_cost, now);
}

/* Reads before it writes, so that a caller who finds the pool in use does not slow its user. */
static bool try_to_take_pool(void) {
    return !atomic_load(&pool.in_use) && !atomic_exchange(&pool.in_use, true);
}

void fdl_run_on_pool(const fdl_job *job) {
    int threads = fdl_useful_threads(job, fdl_get_threads());
    if (threads < 2 || job->chunks > UINT32_MAX || !try_to_take_pool()) {
        fdl_run_chunks(*job, 0, job->chunks);
        return;
    }
    int64_t start = fdl_os_now_ns();
    bool in_a_burst = start - pool.last_job_end < SPIN_NS / 2;
    if (start >= pool.backoff_end && (job->traffic >= MIN_BYTES_TO_WAKE || in_a_burst))
        run_with_workers(job, threads, start);
    else
        fdl_run_chunks(*job, 0, job->chunks);
    pool.last_job_end = fdl_os_now_ns();
    atomic_store_explicit(&pool.in_use, false, memory_order_release);
}

int fdl_useful_threads(const fdl_job *job, int available) {
    size_t useful = job->traffic / MIN_BYTES_PER_THREAD;
    if (useful > job->chunks)
        useful = job->chunks;
    return useful < (size_t)available ? (int)useful : available;
}

void fdl_set_threads(int count) {
    atomic_store(&thread_limit, count < 1 ? 1 : (int)at_most(count, FDL_MAX_THREADS));
}

int fdl_get_threads(void) {
    return atomic_load(&thread_limit);
}

size_t fdl_helped_chunks(void) {
    return atomic_load(&current.helped_chunks);
}
