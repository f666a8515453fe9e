/* Changing the test network. Scenarios that do so are marked ALONE. */
#pragma once
#include <netinet/in.h>

#include "scenario.h"

/* Runs a shell command, without the library under test, and says whether it succeeded. */
__attribute__((format(printf, 1, 2))) bool shell(const char *format, ...);

/* Whether the devices are built in, and not the kernel's. */
bool on_built_in_devices(void);

/* A second link, with an address and an RDMA device of the kind under test. Built-in devices are
 * chosen at the first RDMA call, so `plan_device` must come before that. */
struct link {
	char name[16];
	char address[INET6_ADDRSTRLEN];
};
void name_link(struct link *link);
void plan_device(const struct link *link);
/* Creates the link as a veth device; `raise_link` takes one that exists. */
void add_link(const struct link *link);
void raise_link(const struct link *link);
/* Returns at once: the kernel's removal waits for every program to let go of the device. */
void remove_link(const struct link *link);
