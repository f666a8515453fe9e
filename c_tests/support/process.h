/* A second process or thread. Only one of them may print at a time, so they take turns. */
#pragma once
#include <pthread.h>
#include <sys/types.h>

#include "scenario.h"

/* Forks a process that runs `body` and exits. */
pid_t spawn(void (*body)(void));
/* Pass a number, and the turn, between the parent and its newest child. */
void tell(int value);
int hear(void);
void await_exit(pid_t child);
void kill_child(pid_t child);

/* Skips the scenario unless a child can become another user; and does that. */
void need_second_user(void);
void become_second_user(void);

int entries_in(const char *folder);
int open_descriptors(void);

/* A call that may block, made on a thread of its own. */
struct background {
	pthread_t thread;
	pid_t tid;
	int (*call)(void);
	int result, error;
};
/* Returns once the call has ended or sleeps. */
void start_call(struct background *b, int (*call)(void));
/* Waits for the call to end. If it does, errno becomes the call's. */
bool ended_within(struct background *b, int ms);
/* Prints the call's result, or that it is still blocked. */
void show_call(const char *label, struct background *b, int ms);
/* The same, after sending its thread SIGUSR1 until the call ends. */
void show_interrupted(const char *label, struct background *b);
