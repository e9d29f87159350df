/* os.h for POSIX systems. What only Linux offers is at the end, followed by its stand-ins. */
#define _GNU_SOURCE
#include "platform/os.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef __linux__
#    include <link.h>
#endif

int64_t fdl_os_now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Blocks the signals that come from outside the thread. If a fault's signal were blocked too, the
 * fault would kill the process without running its handler, such as Python's faulthandler. */
static void block_asynchronous_signals(sigset_t *previous) {
    const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    sigset_t blocked;
    sigfillset(&blocked);
    for (size_t k = 0; k < sizeof faults / sizeof *faults; k++)
        sigdelset(&blocked, faults[k]);
    pthread_sigmask(SIG_SETMASK, &blocked, previous);
}

bool fdl_os_start_thread(fdl_thread *thread, void *(*body)(void *), void *argument,
                         size_t stack_bytes) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, stack_bytes);

    sigset_t own_signals;
    block_asynchronous_signals(&own_signals); /* A new thread inherits its creator's mask. */
    pthread_t created;
    int error = pthread_create(&created, &attributes, body, argument);
    pthread_sigmask(SIG_SETMASK, &own_signals, NULL);
    pthread_attr_destroy(&attributes);
    if (error)
        return false;
#ifdef __linux__
    pthread_setname_np(created, "fastdl"); /* Shown by top and by debuggers. */
#endif
    *thread = (fdl_thread)created;
    return true;
}

void fdl_os_yield(void) {
    sched_yield();
}

struct fdl_event {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool is_set;
};

fdl_event *fdl_os_new_event(void) {
    fdl_event *event = calloc(1, sizeof *event);
    if (event) {
        pthread_mutex_init(&event->mutex, NULL);
        pthread_cond_init(&event->changed, NULL);
    }
    return event;
}

void fdl_os_wait_for_event(fdl_event *event) {
    pthread_mutex_lock(&event->mutex);
    while (!event->is_set)
        pthread_cond_wait(&event->changed, &event->mutex);
    event->is_set = false;
    pthread_mutex_unlock(&event->mutex);
}

void fdl_os_set_event(fdl_event *event) {
    pthread_mutex_lock(&event->mutex);
    event->is_set = true;
    pthread_mutex_unlock(&event->mutex);
    pthread_cond_signal(&event->changed);
}

int fdl_os_cpu_count(void) {
    long count = sysconf(_SC_NPROCESSORS_ONLN);
    return count < 1 ? 1 : (int)count;
}

static fdl_library *loaded_library(const char *path) {
    return dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
}

fdl_library *fdl_os_library_providing(const char *function, const char *caller_path) {
    fdl_library *caller = loaded_library(caller_path);
    void *address = caller ? dlsym(caller, function) : NULL;
    if (!address)
        return NULL;
#ifdef __ELF__
    /* ELF's dynamic linker searches the global scope, where preloaded libraries come first, before
     * a library's own dependencies. On macOS a symbol is bound to the library it was linked to. */
    void *global_address = dlsym(RTLD_DEFAULT, function);
    if (global_address)
        address = global_address;
#endif
    Dl_info provider;
    return dladdr(address, &provider) ? loaded_library(provider.dli_fname) : NULL;
}

void *fdl_os_find_function(fdl_library *library, const char *name) {
    return dlsym(library, name);
}

_Static_assert(sizeof(struct sigaction) <= sizeof(fdl_signal_action), "enlarge fdl_signal_action");

void fdl_os_get_signal_action(int number, fdl_signal_action *action) {
    struct sigaction current;
    sigaction(number, NULL, &current);
    memcpy(action, &current, sizeof current);
}

void fdl_os_set_signal_action(int number, const fdl_signal_action *action) {
    struct sigaction saved;
    memcpy(&saved, action, sizeof saved);
    sigaction(number, &saved, NULL);
}

void fdl_os_on_fork(void (*before)(void), void (*in_child)(void)) {
    pthread_atfork(before, NULL, in_child);
}

#ifdef __linux__

int fdl_os_current_cpu(void) {
    return sched_getcpu();
}

/* An fdl_cpu_set has the layout of the kernel's masks. */
bool fdl_os_get_affinity(fdl_cpu_set *cpus) {
    return sched_getaffinity(0, sizeof *cpus, (cpu_set_t *)cpus) == 0;
}

void fdl_os_set_affinity(const fdl_cpu_set *cpus) {
    sched_setaffinity(0, sizeof *cpus, (const cpu_set_t *)cpus);
}

void fdl_os_set_thread_affinity(fdl_thread thread, const fdl_cpu_set *cpus) {
    pthread_setaffinity_np((pthread_t)thread, sizeof *cpus, (const cpu_set_t *)cpus);
}

typedef struct {
    const char *prefix;
    char **paths;
    size_t count, capacity;
} library_search;

static int collect_path(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    library_search *search = data;
    const char *slash = strrchr(library->dlpi_name, '/');
    const char *file_name = slash ? slash + 1 : library->dlpi_name;
    if (strncmp(file_name, search->prefix, strlen(search->prefix)) == 0)
        search->paths[search->count++] = strdup(library->dlpi_name);
    return search->count == search->capacity;
}

size_t fdl_os_libraries_named(const char *prefix, fdl_library **libraries, size_t capacity) {
    /* The libraries are opened after the walk, which holds a lock that dlopen can deadlock on. */
    char *paths[capacity];
    library_search search = {.prefix = prefix, .paths = paths, .capacity = capacity};
    dl_iterate_phdr(collect_path, &search);
    size_t count = 0;
    for (size_t k = 0; k < search.count; k++) {
        fdl_library *library = paths[k] ? loaded_library(paths[k]) : NULL;
        if (library)
            libraries[count++] = library;
        free(paths[k]);
    }
    return count;
}

/* Whether this process was forked and has not started a new program since. */
static bool forked_without_exec(void) {
    enum { PF_FORKNOEXEC = 0x40 };
    char line[256] = "";
    FILE *file = fopen("/proc/self/stat", "re");
    if (!file)
        return false;
    size_t length = fread(line, 1, sizeof line - 1, file);
    fclose(file);
    /* The flags are the seventh field after the program's name, which is in parentheses. */
    const char *name_end = memrchr(line, ')', length);
    unsigned flags;
    return name_end && sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
           (flags & PF_FORKNOEXEC);
}

static bool parent_has_code_at(uintptr_t address) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/maps", (int)getppid());
    FILE *maps = fopen(path, "re");
    if (!maps)
        return false;
    uintptr_t start, end;
    char permissions[5];
    bool found = false;
    while (!found &&
           fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]", &start, &end, permissions) == 3)
        found = start <= address && address < end && permissions[2] == 'x';
    fclose(maps);
    return found;
}

bool fdl_os_inherited_through_fork(const void *code) {
    if (!forked_without_exec())
        return false;
    /* A fork keeps every address. So a parent whose C library lies elsewhere is not the process
     * that we were copied from, or cannot be read, and then nothing rules inheritance out. */
    bool parent_is_the_original = parent_has_code_at((uintptr_t)getppid);
    return !parent_is_the_original || parent_has_code_at((uintptr_t)code);
}

#else

int fdl_os_current_cpu(void) {
    return -1;
}

bool fdl_os_get_affinity(fdl_cpu_set *cpus) {
    (void)cpus;
    return false;
}

void fdl_os_set_affinity(const fdl_cpu_set *cpus) {
    (void)cpus;
}

void fdl_os_set_thread_affinity(fdl_thread thread, const fdl_cpu_set *cpus) {
    (void)thread, (void)cpus;
}

size_t fdl_os_libraries_named(const char *prefix, fdl_library **libraries, size_t capacity) {
    (void)prefix, (void)libraries, (void)capacity;
    return 0;
}

/* Only GNU OpenMP needs the answer, and PyTorch uses it only on Linux. */
bool fdl_os_inherited_through_fork(const void *code) {
    (void)code;
    return false;
}

#endif
