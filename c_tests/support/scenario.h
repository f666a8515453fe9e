/* Declaring scenarios, and printing what they observe, one fact a line.
 * Nothing printed may depend on the device's make or on timing. */
#pragma once
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum scenario_flags {
	/* The kinds of port that the scenario applies to. */
	ROCE = 1 << 0,
	IWARP = 1 << 1,
	IB = 1 << 2,
	IB_CM = ROCE | IB,
	ANY = ROCE | IWARP | IB,
	/* Only for built-in devices, or only for the kernel's. */
	BUILT_IN = 1 << 3,
	KERNEL = 1 << 4,
	/* Changes the network, so nothing else may run in the same namespace. */
	ALONE = 1 << 5,
	/* Waits out a protocol's retries, so it runs apart from the others. */
	SLOW = 1 << 6,
	/* Needs a driver that the host may lack, so on a built-in device too it runs in the guest. */
	GUEST = 1 << 7,
};

struct scenario {
	const char *name;
	unsigned flags;
	void (*run)(void);
	const char *file;
	int line;
	struct scenario *next;
};

void add_scenario(struct scenario *scenario);

#define SCENARIO(name, flags)                                                                   \
	static void scenario_##name(void);                                                      \
	__attribute__((constructor)) static void add_##name(void)                               \
	{                                                                                       \
		static struct scenario s = {#name, flags, scenario_##name, __FILE__, __LINE__, 0}; \
		add_scenario(&s);                                                               \
	}                                                                                       \
	static void scenario_##name(void)

/* How long to wait for what should come, and for what should not. */
#define WAIT_MS 15000
#define QUIET_MS 300

/* The local address given on the command line. */
extern const char *host;

/* While `muted` is not zero, SAY prints nothing: set-up steps use this. */
extern int muted;
#define SAY(...) (muted ? (void)0 : (void)printf(__VA_ARGS__))

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Ends the scenario unless a step that is not under test worked. */
#define MUST(ok) ((ok) ? (void)0 : set_up_failed(#ok))
_Noreturn void set_up_failed(const char *step);

/* Ends a scenario that cannot run here. The runner counts and names it. */
_Noreturn void skip(const char *reason);

/* Print the result of a call that fails with -1 and errno, an errno value, or NULL and errno. */
#define SHOW(label, call) (errno = 0, show_result(label, call))
#define SHOW_STATUS(label, call) (errno = 0, show_status(label, call))
#define SHOW_POINTER(label, call) (errno = 0, show_pointer(label, call))
void show_result(const char *label, int result);
void show_status(const char *label, int status);
void show_pointer(const char *label, const void *pointer);

void fact(const char *label, bool holds);

bool readable(int fd, int ms);
void set_nonblocking(int fd);
long now_ms(void);
bool filled_with(const char *bytes, char value, size_t len);
