#include "threads/affinity.h"

#include <stdatomic.h>

#include "platform/os.h"
#include "threads/openmp.h"

/* A process often has several runtimes, because many wheels bring their own copy. */
static const char *const RUNTIME_NAMES[] = {"libgomp", "libomp", "libiomp"};
enum { MAX_COPIES = 16, NO_PLACE = -1 };

/* The first pinned mask that we found, and the CPUs behind it. LLVM's and Intel's runtimes answer
 * only the threads that they have pinned, and not those that have inherited the mask. */
static struct {
    atomic_bool claimed, ready;
    fdl_cpu_set pinned, usable;
} first_found;

static void add_place(fdl_cpu_set *set, const fdl_openmp *openmp, int place) {
    int cpus[FDL_MAX_CPUS];
    int count = openmp->get_place_num_procs(place);
    if (count > FDL_MAX_CPUS)
        return;
    openmp->get_place_proc_ids(place, cpus);
    for (int k = 0; k < count; k++)
        fdl_cpu_set_add(set, cpus[k]);
}

/* The place that the runtime gave this thread. Simply asking would pin a thread that has none. */
static int assigned_place(const fdl_openmp *openmp, const fdl_cpu_set *own) {
    if (!openmp->get_num_places) /* Places came with OpenMP 4.5. */
        return NO_PLACE;
    if (openmp->is_gnu) /* It pins the thread that loads it, always to the first place. */
        return openmp->get_num_places() > 0 ? 0 : NO_PLACE;
    if (!openmp->set_thread_affinity_mask_initial || openmp->set_thread_affinity_mask_initial())
        return NO_PLACE;
    int place = openmp->get_place_num();
    fdl_os_set_affinity(own); /* The test above has unpinned this thread. */
    return place;
}

static void add_places_if_pinned(fdl_cpu_set *usable, const fdl_cpu_set *own,
                                 fdl_library *runtime) {
    const fdl_openmp openmp = fdl_openmp_functions(runtime);
    int assigned = assigned_place(&openmp, own);
    if (assigned < 0)
        return;
    fdl_cpu_set pinned_to = {0};
    add_place(&pinned_to, &openmp, assigned);
    if (!fdl_cpu_set_equal(&pinned_to, own)) /* The program has set a mask of its own since. */
        return;
    for (int place = 0; place < openmp.get_num_places(); place++)
        add_place(usable, &openmp, place);
}

fdl_cpu_set fdl_usable_cpus(const fdl_cpu_set *own) {
    fdl_cpu_set usable = *own;
    if (fdl_cpu_set_count(own) >= fdl_os_cpu_count())
        return usable;
    if (atomic_load(&first_found.ready) && fdl_cpu_set_equal(own, &first_found.pinned))
        return first_found.usable;
    for (size_t name = 0; name < sizeof RUNTIME_NAMES / sizeof *RUNTIME_NAMES; name++) {
        fdl_library *runtimes[MAX_COPIES];
        size_t count = fdl_os_libraries_named(RUNTIME_NAMES[name], runtimes, MAX_COPIES);
        for (size_t k = 0; k < count; k++)
            add_places_if_pinned(&usable, own, runtimes[k]);
    }
    if (!fdl_cpu_set_equal(&usable, own) && !atomic_exchange(&first_found.claimed, true)) {
        first_found.pinned = *own;
        first_found.usable = usable;
        atomic_store(&first_found.ready, true);
    }
    return usable;
}

int fdl_usable_cpu_count(void) {
    fdl_cpu_set own;
    if (!fdl_os_get_affinity(&own))
        return fdl_os_cpu_count();
    const fdl_cpu_set usable = fdl_usable_cpus(&own);
    return fdl_cpu_set_count(&usable);
}
