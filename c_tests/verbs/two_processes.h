/* An RC connection from the client, in this process, to the server, in a child. */
#pragma once
#include "connect.h"
#include "process.h"

/* The child's `body` begins with accept_parent. */
pid_t connect_to_child(void (*body)(void));
void accept_parent(void);

/* Gives the other process a region's key, and returns the one that it gave. */
uint32_t swap_keys(const struct ibv_mr *mr);

/* As a container's policy might. Threads and children that start later inherit it. */
void forbid_reading_other_processes(void);
