/* How long scenarios run, their seeded choices, and what a process has in use. */
#pragma once
#include <sys/resource.h>
#include <sys/types.h>

#include "scenario.h"

/* `usual` times ROBUST_SCALE, and at least 1. */
long rounds(long usual);
/* Restarts the scenario's time limit, so that only a lack of progress ends it. */
void progressed(void);

/* Each thread has a sequence of its own, which follows from ROBUST_SEED and `stream`. */
void choose_stream(long stream);
uint64_t random_bits(void);
unsigned random_below(unsigned bound);

int mapped_rings(void);
/* Whether that, or `open_descriptors`, falls to `count` within the usual wait. */
bool falls_to(int (*measure)(void), int count);
long heap_bytes(void);

/* Sets a soft limit. RLIM_INFINITY means the hard one. */
void set_limit(int resource, rlim_t limit);
void set_port_range(int first, int last);
