/* A second process or thread. */
#include "process.h"

#include <dirent.h>
#include <grp.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define NOBODY 65534

static int turns = -1;

static bool is_busy(pid_t tid)
{
	char path[64], state = 'S';
	snprintf(path, sizeof path, "/proc/self/task/%d/stat", tid);
	FILE *stat = fopen(path, "r");
	if (!stat)
		return false;
	bool busy = fscanf(stat, "%*d (%*[^)]) %c", &state) == 1 && (state == 'R' || state == 'D');
	fclose(stat);
	return busy;
}

/* AddressSanitizer does not guard its locks across fork, so a child hangs if another thread held one. */
static void let_other_threads_rest(void)
{
#ifdef __SANITIZE_ADDRESS__
	for (int calm_looks = 0; calm_looks < 3; usleep(2000)) {
		DIR *threads = opendir("/proc/self/task");
		MUST(threads);
		calm_looks++;
		for (struct dirent *entry; (entry = readdir(threads));)
			if (atoi(entry->d_name) != gettid() && is_busy(atoi(entry->d_name)))
				calm_looks = 0;
		closedir(threads);
	}
#endif
}

pid_t spawn(void (*body)(void))
{
	int ends[2];
	struct pollfd last = {.fd = turns};
	if (poll(&last, 1, 0) == 1 && last.revents & POLLHUP)
		close(turns);
	MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	let_other_threads_rest();
	pid_t child = fork();
	MUST(child >= 0);
	turns = ends[child == 0];
	close(ends[child != 0]);
	if (child)
		return child;
	MUST(!prctl(PR_SET_PDEATHSIG, SIGKILL));
	body();
	exit(0);
}

void tell(int value)
{
	MUST(write(turns, &value, sizeof value) == sizeof value);
}

int hear(void)
{
	int value;
	MUST(read(turns, &value, sizeof value) == sizeof value);
	return value;
}

static bool exits_cleanly(pid_t child)
{
	int status;
	MUST(waitpid(child, &status, 0) == child);
	return status == 0;
}

void await_exit(pid_t child)
{
	MUST(exits_cleanly(child));
}

void kill_child(pid_t child)
{
	MUST(!kill(child, SIGKILL));
	MUST(!exits_cleanly(child));
}

static bool change_user(void)
{
	return !setgroups(0, NULL) && !setgid(NOBODY) && !setuid(NOBODY);
}

static void try_changing_user(void)
{
	_exit(!change_user());
}

void need_second_user(void)
{
	if (!exits_cleanly(spawn(try_changing_user)))
		skip("only root can become a second user");
}

void become_second_user(void)
{
	MUST(change_user());
	MUST(!prctl(PR_SET_PDEATHSIG, SIGKILL)); /* a change of user clears it */
}

static void *make_call(void *argument)
{
	struct background *b = argument;
	__atomic_store_n(&b->tid, gettid(), __ATOMIC_RELEASE);
	b->result = b->call();
	b->error = errno;
	return NULL;
}

void start_call(struct background *b, int (*call)(void))
{
	*b = (struct background){.call = call};
	MUST(!pthread_create(&b->thread, NULL, make_call, b));
	for (int calm_looks = 0; calm_looks < 5; usleep(5000)) {
		pid_t tid = __atomic_load_n(&b->tid, __ATOMIC_ACQUIRE);
		calm_looks = tid && !is_busy(tid) ? calm_looks + 1 : 0;
	}
}

bool ended_within(struct background *b, int ms)
{
	for (long end = now_ms() + ms; pthread_tryjoin_np(b->thread, NULL); usleep(1000))
		if (now_ms() > end)
			return false;
	errno = b->error;
	return true;
}

void show_call(const char *label, struct background *b, int ms)
{
	if (ended_within(b, ms))
		show_result(label, b->result);
	else
		printf("%s: blocked\n", label);
}

void show_interrupted(const char *label, struct background *b)
{
	/* A signal that comes before the call sleeps, or between two of its waits, interrupts nothing. */
	for (long end = now_ms() + WAIT_MS; now_ms() < end;) {
		pthread_kill(b->thread, SIGUSR1);
		if (ended_within(b, 100)) {
			show_result(label, b->result);
			return;
		}
	}
	show_call(label, b, 0);
}

int entries_in(const char *folder)
{
	int count = 0;
	DIR *listing = opendir(folder);
	MUST(listing);
	while (readdir(listing))
		count++;
	closedir(listing);
	return count - 2; /* . and .. */
}

int open_descriptors(void)
{
	return entries_in("/proc/self/fd") - 1; /* the listing's own */
}
