/* Saves and restores what the process does on a signal, whoever installed it. */
#ifndef FDL_SIGNALS_H
#define FDL_SIGNALS_H

#include <signal.h>
#include <stddef.h>

typedef struct sigaction fdl_signal_action;

static inline void fdl_get_signal_action(int number, fdl_signal_action *action) {
    sigaction(number, NULL, action);
}

static inline void fdl_set_signal_action(int number, const fdl_signal_action *action) {
    sigaction(number, action, NULL);
}

#endif
