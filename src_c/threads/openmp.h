/* The functions that we call in an OpenMP runtime that another library has loaded. fastdl links no
 * OpenMP runtime of its own. */
#ifndef FDL_OPENMP_H
#define FDL_OPENMP_H

#include "platform/os.h"

/* A function is NULL if the runtime lacks it. */
typedef struct {
    /* GNU's runtime, or else LLVM's or Intel's. Those two share their source. */
    bool is_gnu;

    void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
    int (*get_thread_num)(void);
    int (*get_num_threads)(void);
    int (*pause_resource_all)(int kind);

    /* A place is a set of CPUs that OpenMP may pin a thread to. */
    int (*get_num_places)(void);
    int (*get_place_num)(void);
    int (*get_place_num_procs)(int place);
    void (*get_place_proc_ids)(int place, int *cpus);

    /* LLVM and Intel only: unpins the calling thread and returns 0, if the runtime has started
     * and knows that thread. */
    int (*set_thread_affinity_mask_initial)(void);
} fdl_openmp;

fdl_openmp fdl_openmp_functions(fdl_library *runtime);

#endif
