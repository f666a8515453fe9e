/* A suite's command line:
 *   PROGRAM ADDRESS SCENARIO   runs one scenario
 *   PROGRAM                    lists the scenarios
 *   PROGRAM --describe         lists them with their flags */
#include "scenario.h"

#include <fcntl.h>
#include <poll.h>
#include <time.h>

#define LIMIT_S 60
#define SLOW_LIMIT_S 200
#define EXIT_USAGE 2
#define EXIT_SKIPPED 77

const char *host;
int muted;
static struct scenario *scenarios;

static bool precedes(const struct scenario *a, const struct scenario *b)
{
	int order = strcmp(a->file, b->file);
	return order ? order < 0 : a->line < b->line;
}

void add_scenario(struct scenario *scenario)
{
	struct scenario **place = &scenarios;
	for (struct scenario *s = scenarios; s; s = s->next)
		if (!strcmp(s->name, scenario->name)) {
			fprintf(stderr, "%s and %s both have a scenario %s\n", s->file, scenario->file, s->name);
			exit(EXIT_USAGE);
		}
	while (*place && precedes(*place, scenario))
		place = &(*place)->next;
	scenario->next = *place;
	*place = scenario;
}

void set_up_failed(const char *step)
{
	printf("set-up failed: %s: %m\n", step);
	exit(1);
}

void skip(const char *reason)
{
	puts(reason);
	exit(EXIT_SKIPPED);
}

static const char *errno_name(int value)
{
	const char *name = value ? strerrorname_np(value) : "(errno not set)";
	return name ? name : "(unknown errno)";
}

void show_result(const char *label, int result)
{
	if (result == -1)
		printf("%s: -1 %s\n", label, errno_name(errno));
	else
		printf("%s: %d\n", label, result);
}

void show_status(const char *label, int status)
{
	if (status > 0)
		printf("%s: %s\n", label, errno_name(status));
	else
		show_result(label, status);
}

void show_pointer(const char *label, const void *pointer)
{
	if (pointer)
		printf("%s: ok\n", label);
	else
		printf("%s: NULL %s\n", label, errno_name(errno));
}

void fact(const char *label, bool holds)
{
	printf("%s: %s\n", label, holds ? "yes" : "no");
}

bool readable(int fd, int ms)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, ms) == 1;
}

void set_nonblocking(int fd)
{
	MUST(!fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK));
}

long now_ms(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

bool filled_with(const char *bytes, char value, size_t len)
{
	while (len--)
		if (bytes[len] != value)
			return false;
	return true;
}

static void list(bool with_flags)
{
	static const char *const words[] = {"roce", "iwarp", "ib", "built-in", "kernel", "alone", "slow", "guest"};
	for (struct scenario *s = scenarios; s; s = s->next) {
		printf("%s", s->name);
		for (size_t bit = 0; with_flags && bit < COUNT(words); bit++)
			if (s->flags & 1u << bit)
				printf(" %s", words[bit]);
		printf("\n");
	}
}

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	if (argc == 1 || (argc == 2 && !strcmp(argv[1], "--describe"))) {
		list(argc == 2);
		return 0;
	}
	for (struct scenario *s = scenarios; s && argc == 3; s = s->next)
		if (!strcmp(s->name, argv[2])) {
			host = argv[1];
			alarm(s->flags & SLOW ? SLOW_LIMIT_S : LIMIT_S);
			s->run();
			return 0;
		}
	fprintf(stderr, "usage: %s ADDRESS SCENARIO; without arguments it lists the scenarios\n", argv[0]);
	return EXIT_USAGE;
}
