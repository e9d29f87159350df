#include "threads/openmp.h"

fdl_openmp fdl_openmp_functions(fdl_library *runtime) {
    return (fdl_openmp){
        .is_gnu = !fdl_os_find_function(runtime, "__kmpc_fork_call"),
        /* LLVM's and Intel's runtimes offer GNU's entry point too. */
        .parallel = fdl_os_find_function(runtime, "GOMP_parallel"),
        .get_thread_num = fdl_os_find_function(runtime, "omp_get_thread_num"),
        .get_num_threads = fdl_os_find_function(runtime, "omp_get_num_threads"),
        .pause_resource_all = fdl_os_find_function(runtime, "omp_pause_resource_all"),
        .get_num_places = fdl_os_find_function(runtime, "omp_get_num_places"),
        .get_place_num = fdl_os_find_function(runtime, "omp_get_place_num"),
        .get_place_num_procs = fdl_os_find_function(runtime, "omp_get_place_num_procs"),
        .get_place_proc_ids = fdl_os_find_function(runtime, "omp_get_place_proc_ids"),
        .set_thread_affinity_mask_initial =
            fdl_os_find_function(runtime, "kmp_set_thread_affinity_mask_initial"),
    };
}
