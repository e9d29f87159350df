/* All that fastdl's compiled code needs from an operating system. One file in this folder
 * implements it for each family of systems, and SYSTEMS in setup.py chooses that file. No other C
 * or Cython code calls the system.
 *
 * Any thread may call these functions at any time. Where a system lacks a feature, the function's
 * comment says what to return instead. */
#ifndef FDL_OS_H
#define FDL_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "platform/cpu_set.h"

/* Marks a function that other programs may look up by name. All other symbols are hidden. */
#ifdef _WIN32
#    define FDL_EXPORT __declspec(dllexport)
#else
#    define FDL_EXPORT __attribute__((visibility("default")))
#endif

/* Time */

/* Nanoseconds on a clock that never goes back. The pool reads it in its spin loops, so it must be
 * cheap, and must resolve a microsecond or less. */
int64_t fdl_os_now_ns(void);

/* Threads */

typedef uintptr_t fdl_thread;

/* Runs body(argument) on a new thread, and returns false if the system refuses. The thread is
 * never joined, and must not keep the process from exiting. Signals sent to the process must go to
 * other threads, but a fault in this one must reach the process's handler. */
bool fdl_os_start_thread(fdl_thread *thread, void *(*body)(void *), void *argument,
                         size_t stack_bytes);

/* Lets another thread that is ready to run have this CPU. Returns at once if there is none. */
void fdl_os_yield(void);

/* A flag that one thread sleeps on and others set. It starts clear, and is never freed. */
typedef struct fdl_event fdl_event;

/* Returns NULL if the system refuses. */
fdl_event *fdl_os_new_event(void);

/* Sleeps until the event is set, which it may be already, and then clears it. */
void fdl_os_wait_for_event(fdl_event *event);

void fdl_os_set_event(fdl_event *event);

/* CPUs */

/* How many CPUs the machine has online: at least 1. */
int fdl_os_cpu_count(void);

/* The CPU that this thread is running on, or -1 if the system does not tell. */
int fdl_os_current_cpu(void);

/* Reads the CPUs that this thread may run on. Returns false if the system does not tell. */
bool fdl_os_get_affinity(fdl_cpu_set *cpus);

/* These restrict this thread, or another, to some CPUs. They do nothing if the system refuses. */
void fdl_os_set_affinity(const fdl_cpu_set *cpus);
void fdl_os_set_thread_affinity(fdl_thread thread, const fdl_cpu_set *cpus);

/* Shared libraries. These functions find libraries that are loaded already, and load none. */

typedef struct fdl_library fdl_library;

/* Returns the library that `function` resolves to for the library at `caller_path` and the
 * libraries that it links, or NULL if there is none. The result may be a preloaded library, and not
 * the one that the caller was built with. */
fdl_library *fdl_os_library_providing(const char *function, const char *caller_path);

/* Stores up to `capacity` libraries whose file names start with `prefix`, and returns how many.
 * This serves only to undo OpenMP's pinning of threads, so a system without affinity returns 0. */
size_t fdl_os_libraries_named(const char *prefix, fdl_library **libraries, size_t capacity);

/* The address of a function that the library exports, or NULL. */
void *fdl_os_find_function(fdl_library *library, const char *name);

/* Signals */

/* What the process does on a signal, in the system's own form. */
typedef struct {
    uint64_t opaque[32];
} fdl_signal_action;

/* These save and restore a signal's action, whoever installed it. A system on which only Python
 * installs handlers may do nothing in both. */
void fdl_os_get_signal_action(int number, fdl_signal_action *action);
void fdl_os_set_signal_action(int number, const fdl_signal_action *action);

/* Fork. On a system without it, the first function does nothing and the second returns false. */

/* Has the forking thread call `before` ahead of each fork, and `in_child` in the new process.
 * Either may be NULL. */
void fdl_os_on_fork(void (*before)(void), void (*in_child)(void));

/* Whether this process is a fork of one that may have loaded the code at this address already. */
bool fdl_os_inherited_through_fork(const void *code);

#endif
