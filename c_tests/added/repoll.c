/* repoll_create, repoll_ctl and repoll_wait, which follow epoll(7). */
#include "sockets.h"

static int set;

static int control(int operation, int fd, unsigned events, const char *name)
{
	return repoll_ctl(set, operation, fd, &(struct epoll_event){.events = events, .data.ptr = (void *)name});
}

static void show_wait(int ms)
{
	struct epoll_event events[8];
	int count = repoll_wait(set, events, COUNT(events), ms);
	if (count <= 0)
		show_result("wait", count);
	for (int i = 0; i < count; i++)
		show_events(events[i].data.ptr, events[i].events);
}

static void watch_far(unsigned events)
{
	join_sockets(NULL);
	MUST((set = repoll_create(EPOLL_CLOEXEC)) >= 0);
	MUST(!control(EPOLL_CTL_ADD, far, events, "server"));
}

SCENARIO(repoll_mistakes, ANY)
{
	struct epoll_event event;
	watch_far(EPOLLIN);
	SHOW("add twice", control(EPOLL_CTL_ADD, far, EPOLLIN, ""));
	SHOW("change a stranger", control(EPOLL_CTL_MOD, near, EPOLLIN, ""));
	SHOW("remove a stranger", repoll_ctl(set, EPOLL_CTL_DEL, near, NULL));
	SHOW("add itself", control(EPOLL_CTL_ADD, set, EPOLLIN, ""));
	SHOW("add no descriptor", control(EPOLL_CTL_ADD, 999, EPOLLIN, ""));
	SHOW("add without an event", repoll_ctl(set, EPOLL_CTL_ADD, near, NULL));
	SHOW("no such operation", control(99, near, EPOLLIN, ""));
	SHOW("wait on a socket", repoll_wait(near, &event, 1, 0));
	SHOW("wait for no events", repoll_wait(set, &event, 0, 0));
	SHOW("close it with a member", rclose(set));
	SHOW("wait afterwards", repoll_wait(set, &event, 1, 0));
}

SCENARIO(repoll_levels, ANY)
{
	watch_far(EPOLLIN | EPOLLRDHUP);
	show_wait(20);
	send_text(near, "data");
	show_wait(WAIT_MS);
	show_wait(0);
	show_poll("the set itself", set, POLLIN, 0);
	drain(far, 4);
	show_wait(0);
	MUST(!control(EPOLL_CTL_MOD, far, EPOLLOUT, "changed"));
	show_wait(0);
	MUST(!repoll_ctl(set, EPOLL_CTL_DEL, far, NULL));
	show_wait(0);
	MUST(!control(EPOLL_CTL_ADD, far, EPOLLRDHUP, "again") && !rshutdown(near, SHUT_WR));
	show_wait(WAIT_MS);
	MUST(!rclose(far));
	show_wait(0);
}

SCENARIO(repoll_edges, ANY)
{
	watch_far(EPOLLIN | EPOLLET);
	for (int i = 0; i < 2; i++) {
		send_text(near, "data");
		show_wait(WAIT_MS);
		show_wait(0);
	}
	MUST(!control(EPOLL_CTL_MOD, far, EPOLLIN | EPOLLONESHOT, "once"));
	show_wait(0);
	send_text(near, "data");
	drain(far, 12);
	send_text(near, "data");
	show_wait(QUIET_MS);
	MUST(!control(EPOLL_CTL_MOD, far, EPOLLIN | EPOLLONESHOT, "once more"));
	show_wait(WAIT_MS);

	size_t sent = fill(far);
	MUST(!control(EPOLL_CTL_MOD, far, EPOLLOUT | EPOLLET, "room"));
	show_wait(0);
	drain(near, sent);
	show_wait(WAIT_MS);
	show_wait(0);
}

static int wait_for_one(void)
{
	struct epoll_event event;
	return repoll_wait(set, &event, 1, -1);
}

SCENARIO(repoll_with_a_pipe, ANY)
{
	struct background call;
	int pipe_ends[2], seen[3] = {0};
	MUST(!pipe(pipe_ends));
	join_sockets(NULL);
	MUST((set = repoll_create(0)) >= 0);
	start_call(&call, wait_for_one);
	int members[] = {near, far, pipe_ends[1]};
	for (size_t i = 0; i < COUNT(members); i++)
		MUST(!repoll_ctl(set, EPOLL_CTL_ADD, members[i], &(struct epoll_event){EPOLLOUT, {.ptr = &seen[i]}}));
	show_call("a wait that began on the empty set", &call, WAIT_MS);
	for (int i = 0; i < 8; i++) {
		struct epoll_event event;
		MUST(repoll_wait(set, &event, 1, 0) == 1);
		++*(int *)event.data.ptr;
	}
	fact("one at a time, none starves", seen[0] && seen[1] && seen[2]);
}
