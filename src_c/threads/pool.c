/* The caller of a job deals its chunks into one home range per thread and starts on its own.
 * Whoever finishes a range waits a moment and then takes chunks from the far end of the others, so
 * the caller depends only on chunks in progress, never on a worker arriving.
 *
 * Claiming a chunk is what makes a job safe to read: the caller publishes the job before the
 * ranges, and cannot return while a chunk is unfinished. A late worker finds the ranges empty, or
 * holding the next job, which it may just as well help with. */
#define _GNU_SOURCE
#include "threads/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#include "platform/cpu.h"

/* Adjacent-line prefetchers pair 64-byte lines. */
#define OWN_LINE _Alignas(128)

enum {
    /* Below this traffic per thread, handing work to a spinning worker costs more than it saves. */
    SHARE_BYTES = 96 << 10,
    /* A sleeping worker needs tens of microseconds to arrive: a lone job must outlast that. */
    WAKE_BYTES = 4 << 20,
    /* Long enough to bridge the Python code between two kernels. */
    SPIN_NS = 100000,
    /* A thread out of work waits this long before it takes chunks from another, whose cache holds
     * their data, and before it offers its core to other threads. */
    PATIENCE_NS = 5000,
    /* A yield that takes this long ran another thread: the core is wanted. */
    CONTENDED_NS = 20000,
    /* A few wake-ups, which a burst of small jobs needs before it gains. */
    MAX_DEBT_NS = 40000,
    /* About a time slice, so that one preemption does not end a profitable run. */
    MAX_CREDIT_NS = 4000000,
    /* Publishing a job moves a few cache lines between cores, and shows what that costs: 6 times
     * more across chiplets than within one. The job's own small arrays then move as well. */
    HIDDEN_TRANSFERS = 10,
    MAX_TRANSFER_NS = 500,
    /* Going alone for this multiple of the time lost holds the loss under 1%. */
    REST_FACTOR = 128,
    MAX_REST_NS = 200000000,
    /* Tasks keep buffers on the stack, and musl's default is only 128 KiB. */
    STACK_BYTES = 2 << 20,
};

typedef struct {
    OWN_LINE _Atomic uint64_t range; /* Unclaimed chunks: the end above, the first below. */
    OWN_LINE atomic_bool asleep;
    pthread_mutex_t mutex;
    pthread_cond_t wakeup;
    pthread_t thread;
    int avoided_cpu;
} seat;

/* Seat 0 is the caller's. */
static seat seats[FDL_MAX_THREADS];

static struct {
    OWN_LINE atomic_uint serial;
    atomic_int width;
    atomic_bool backwards;
    fdl_task task;
    void *context;
    uint64_t float_mode;
    OWN_LINE atomic_size_t helped; /* Finished by workers, over all jobs. */
} job;

/* All but `taken` belongs to the caller that set it. */
static struct {
    OWN_LINE atomic_bool taken;
    int workers;
    int64_t last_end;
    int64_t balance; /* Time that sharing has saved, less what it has lost. */
    int64_t alone_until;
} pool;

static atomic_int thread_limit = 1;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static int64_t at_most(int64_t value, int64_t limit) {
    return value < limit ? value : limit;
}

static bool claim(seat *from, bool from_front, size_t *chunk) {
    uint64_t range = atomic_load_explicit(&from->range, memory_order_relaxed);
    for (;;) {
        uint32_t first = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (first == end)
            return false;
        *chunk = from_front ? first : end - 1;
        uint64_t rest = from_front ? range + 1 : range - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&from->range, &range, rest))
            return true;
    }
}

/* Runs what it can claim of one seat's chunks, and returns how many. */
static size_t drain(seat *from, bool at_home) {
    size_t done = 0, chunk;
    bool backwards = atomic_load_explicit(&job.backwards, memory_order_relaxed);
    while (claim(from, at_home != backwards, &chunk)) {
        /* Results must not depend on which thread computes them. */
        if (done++ == 0 && cpu_float_mode() != job.float_mode)
            cpu_set_float_mode(job.float_mode);
        job.task(job.context, chunk);
    }
    return done;
}

static size_t steal(int home, int width) {
    size_t done = 0;
    for (int step = 1; step < width; step++)
        done += drain(&seats[(home + step) % width], false);
    return done;
}

/* Waits a moment in a loop that began at `start`, and returns the time. */
static int64_t pause_since(int64_t start, int64_t now) {
    if (now - start < PATIENCE_NS)
        cpu_relax();
    else
        sched_yield();
    return now_ns();
}

/* Workers */

static bool has_job(int home, unsigned seen) {
    return atomic_load(&job.serial) != seen && home < atomic_load(&job.width);
}

static void report(size_t done) {
    if (done)
        atomic_fetch_add(&job.helped, done);
}

/* Helps with what is left of this job while it waits for the next. */
static bool spin_for_job(int home, int width, unsigned seen) {
    int64_t start = now_ns(), before = start;
    bool stolen = home >= width;
    while (!has_job(home, seen)) {
        if (!stolen && before - start >= PATIENCE_NS) {
            report(steal(home, width));
            stolen = true;
            before = now_ns();
            start = before - PATIENCE_NS;
        }
        int64_t after = pause_since(start, before);
        if (after - start > SPIN_NS || after - before > CONTENDED_NS)
            return false;
        before = after;
    }
    return true;
}

static void sleep_until_woken(int home, unsigned seen) {
    seat *self = &seats[home];
    pthread_mutex_lock(&self->mutex);
    atomic_store(&self->asleep, true);
    if (has_job(home, seen)) /* Published just before its caller could see us asleep. */
        atomic_store(&self->asleep, false);
    while (atomic_load(&self->asleep))
        pthread_cond_wait(&self->wakeup, &self->mutex);
    pthread_mutex_unlock(&self->mutex);
}

static void *work(void *argument) {
    int home = (int)(intptr_t)argument;
    for (;;) {
        unsigned seen = atomic_load(&job.serial);
        int width = atomic_load(&job.width);
        if (home < width)
            report(drain(&seats[home], true));
        if (!spin_for_job(home, width, seen))
            sleep_until_woken(home, seen);
    }
    return NULL;
}

/* Callers */

/* Only the forking thread lives on in a child, and it was not inside a job. */
static void forget_workers(void) {
    memset(seats, 0, (size_t)(pool.workers + 1) * sizeof *seats);
    memset(&pool, 0, sizeof pool);
}

__attribute__((constructor)) static void watch_for_fork(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

/* A worker that the system refuses is simply missing: others take its range. */
static void start_workers(int count) {
    /* Workers inherit a full mask, so that signals go to the application's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (pool.workers < count) {
        intptr_t home = pool.workers + 1;
        seats[home].avoided_cpu = -1;
        pthread_mutex_init(&seats[home].mutex, NULL);
        pthread_cond_init(&seats[home].wakeup, NULL);
        if (pthread_create(&seats[home].thread, &attributes, work, (void *)home))
            break;
        pool.workers++;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

/* Linux likes to wake a thread on its waker's core, where a worker only takes turns with it. */
static void keep_off_this_cpu(seat *worker) {
#ifdef __linux__
    int cpu = sched_getcpu();
    cpu_set_t allowed;
    if (cpu == worker->avoided_cpu || sched_getaffinity(0, sizeof allowed, &allowed))
        return;
    worker->avoided_cpu = cpu;
    CPU_CLR(cpu, &allowed);
    pthread_setaffinity_np(worker->thread, sizeof allowed, &allowed); /* Refuses an empty set. */
#else
    (void)worker;
#endif
}

static void wake(seat *worker) {
    keep_off_this_cpu(worker);
    if (!atomic_load(&worker->asleep))
        return;
    pthread_mutex_lock(&worker->mutex);
    atomic_store(&worker->asleep, false);
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->wakeup);
}

static void publish(fdl_request wanted, int width) {
    size_t chunks = wanted.chunks;
    job.task = wanted.task;
    job.context = wanted.context;
    atomic_store_explicit(&job.backwards, wanted.backwards, memory_order_relaxed);
    job.float_mode = cpu_float_mode();
    atomic_store_explicit(&job.width, width, memory_order_relaxed);
    for (int home = 0; home < width; home++) {
        uint64_t first = chunks * home / width, end = chunks * (home + 1) / width;
        atomic_store_explicit(&seats[home].range, end << 32 | first, memory_order_release);
    }
    atomic_fetch_add(&job.serial, 1);
}

/* Notices when sharing has been losing time, as when workers do not get a core. */
static void settle_account(int64_t saved, int64_t now) {
    pool.balance = at_most(pool.balance + saved, MAX_CREDIT_NS);
    if (pool.balance < -MAX_DEBT_NS) {
        pool.alone_until = now + at_most(-pool.balance * REST_FACTOR, MAX_REST_NS);
        pool.balance = 0;
    }
}

static void share(fdl_request wanted, int width, int64_t start) {
    size_t chunks = wanted.chunks, helped_before = atomic_load(&job.helped);
    if (pool.workers < width - 1)
        start_workers(width - 1);
    publish(wanted, width);
    int64_t hidden = HIDDEN_TRANSFERS * at_most(now_ns() - start, MAX_TRANSFER_NS);
    for (int home = 1; home < width && home <= pool.workers; home++)
        wake(&seats[home]);

    int64_t own_start = now_ns();
    size_t own = drain(&seats[0], true);
    int64_t own_end = now_ns(), end = own_end, busy = own_end - own_start;
    bool stolen = false;
    while (atomic_load(&job.helped) - helped_before != chunks - own) {
        if (!stolen && end - own_end >= PATIENCE_NS) {
            own += steal(0, width);
            stolen = true;
            busy += now_ns() - end;
        }
        end = pause_since(own_start + busy, end);
    }

    /* Help that comes late scatters the data over caches, and slows the chunks timed here. */
    if (own > chunks - chunks / 4)
        hidden += busy / 8;
    int64_t alone = own ? (int64_t)((double)busy * chunks / own) : end - start;
    settle_account(alone - (end - start) - hidden, end);
}

int fdl_useful_threads(int available, size_t chunks, size_t traffic) {
    size_t shares = traffic / SHARE_BYTES < chunks ? traffic / SHARE_BYTES : chunks;
    return shares < (size_t)available ? (int)shares : available;
}

void fdl_parallel(fdl_task task, void *context, size_t chunks, size_t traffic, bool backwards) {
    const fdl_request wanted = {task, context, chunks, backwards};
    int width = fdl_useful_threads(fdl_get_threads(), chunks, traffic);
    if (width < 2 || chunks > UINT32_MAX || atomic_load(&pool.taken) ||
        atomic_exchange(&pool.taken, true)) {
        fdl_run_range(wanted, 0, chunks);
        return;
    }
    int64_t start = now_ns();
    bool in_a_burst = start - pool.last_end < SPIN_NS / 2;
    if (start >= pool.alone_until && (traffic >= WAKE_BYTES || in_a_burst))
        share(wanted, width, start);
    else
        fdl_run_range(wanted, 0, chunks);
    pool.last_end = now_ns();
    atomic_store_explicit(&pool.taken, false, memory_order_release);
}

void fdl_set_threads(int count) {
    atomic_store(&thread_limit, count < 1 ? 1 : (int)at_most(count, FDL_MAX_THREADS));
}

int fdl_get_threads(void) {
    return atomic_load(&thread_limit);
}

size_t fdl_helped_chunks(void) {
    return atomic_load(&job.helped);
}
