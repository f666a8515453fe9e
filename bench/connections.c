/* What connections cost, between two processes, with blocking calls.
 *
 *   connections tcp ADDRESS COUNT     connect, one exchange, close
 *   connections rdma ADDRESS COUNT    resolve, QP, connect, disconnect, destroy
 *   connections hold ADDRESS COUNT    keep them all, and exchange messages on the last
 *   connections idle ADDRESS COUNT    the same, and then count the wake-ups of two idle seconds
 *
 * Prints one "name value" line for each figure. It uses only rdma-core's calls, so LD_PRELOAD
 * chooses the library. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(ok) \
	do { \
		if (!(ok)) { \
			fprintf(stderr, "connections: line %d: %s: %m\n", __LINE__, #ok); \
			exit(1); \
		} \
	} while (0)

enum { WARM_UP = 20, EXCHANGES = 200000, TIMEOUT_MS = 2000 };

static struct sockaddr_in server = {.sin_family = AF_INET};
static int count;
/* The server sends its port, and later its memory use, up this pipe. */
static int news[2];

static struct rdma_event_channel *channel;
static struct ibv_cq *cq;

static double microseconds(clockid_t clock)
{
	struct timespec now;
	clock_gettime(clock, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double resident_kib(void)
{
	long pages;
	FILE *statm = fopen("/proc/self/statm", "r");
	MUST(statm && fscanf(statm, "%*d %ld", &pages) == 1);
	fclose(statm);
	return pages * (getpagesize() / 1024.0);
}

static void tell(double number)
{
	MUST(write(news[1], &number, sizeof number) == sizeof number);
}

static double hear(void)
{
	double number;
	MUST(read(news[0], &number, sizeof number) == sizeof number);
	return number;
}

static void time_each(void (*connection)(void))
{
	for (int i = 0; i < WARM_UP; i++)
		connection();
	double start = microseconds(CLOCK_MONOTONIC);
	for (int i = 0; i < count; i++)
		connection();
	printf("connection_us %.2f\n", (microseconds(CLOCK_MONOTONIC) - start) / count);
}

static void tcp_server(void)
{
	socklen_t len = sizeof server;
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	MUST(!bind(listener, (void *)&server, len) && !listen(listener, 128));
	MUST(!getsockname(listener, (void *)&server, &len));
	tell(server.sin_port);
	for (int i = 0; i < WARM_UP + count; i++) {
		char byte;
		int fd = accept(listener, NULL, NULL);
		MUST(read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1);
		close(fd);
	}
}

static void tcp_connection(void)
{
	char byte = 0;
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	MUST(!connect(fd, (void *)&server, sizeof server));
	MUST(write(fd, &byte, 1) == 1 && read(fd, &byte, 1) == 1);
	close(fd);
}

static void tcp_client(void)
{
	time_each(tcp_connection);
}

static enum rdma_cm_event_type next_event(struct rdma_cm_id **id)
{
	struct rdma_cm_event *event;
	MUST(!rdma_get_cm_event(channel, &event));
	enum rdma_cm_event_type type = event->event;
	*id = event->id;
	rdma_ack_cm_event(event);
	return type;
}

static void expect(enum rdma_cm_event_type wanted)
{
	struct rdma_cm_id *id;
	MUST(next_event(&id) == wanted);
}

static void add_qp(struct rdma_cm_id *id)
{
	if (!cq)
		MUST(cq = ibv_create_cq(id->verbs, 16, NULL, NULL, 0));
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {2, 2, 1, 1}, .sq_sig_all = 1};
	MUST(!rdma_create_qp(id, NULL, &attr));
}

static struct rdma_conn_param param = {.retry_count = 7, .rnr_retry_count = 7};

/* Serves until `wanted` has come `times` times, and returns the id that it last came for. */
static struct rdma_cm_id *serve(enum rdma_cm_event_type wanted, int times)
{
	struct rdma_cm_id *id = NULL;
	while (times) {
		enum rdma_cm_event_type type = next_event(&id);
		if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
			add_qp(id);
			MUST(!rdma_accept(id, &param));
		} else if (type == RDMA_CM_EVENT_DISCONNECTED) {
			rdma_disconnect(id);
			rdma_destroy_qp(id);
			MUST(!rdma_destroy_id(id));
		}
		times -= type == wanted;
	}
	return id;
}

static void rdma_listener(void)
{
	struct rdma_cm_id *id;
	MUST(channel = rdma_create_event_channel());
	MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(id, (void *)&server) && !rdma_listen(id, 128));
	tell(rdma_get_src_port(id));
}

static void rdma_server(void)
{
	rdma_listener();
	serve(RDMA_CM_EVENT_DISCONNECTED, WARM_UP + count);
}

static struct rdma_cm_id *dial(void)
{
	struct rdma_cm_id *id;
	if (!channel)
		MUST(channel = rdma_create_event_channel());
	MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, (void *)&server, TIMEOUT_MS));
	expect(RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(!rdma_resolve_route(id, TIMEOUT_MS));
	expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
	add_qp(id);
	MUST(!rdma_connect(id, &param));
	expect(RDMA_CM_EVENT_ESTABLISHED);
	return id;
}

static void rdma_connection(void)
{
	struct rdma_cm_id *id = dial();
	MUST(!rdma_disconnect(id));
	expect(RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_qp(id);
	MUST(!rdma_destroy_id(id));
}

static void rdma_client(void)
{
	time_each(rdma_connection);
}

static void post_receive(struct ibv_qp *qp)
{
	struct ibv_recv_wr wr = {0}, *bad;
	MUST(!ibv_post_recv(qp, &wr, &bad));
}

static void post_send(struct ibv_qp *qp)
{
	struct ibv_send_wr wr = {.opcode = IBV_WR_SEND}, *bad;
	MUST(!ibv_post_send(qp, &wr, &bad));
}

/* Empty messages go to and fro, with both ends polling. Returns the time of one way. */
static double exchange(struct ibv_qp *qp, int first)
{
	double start = microseconds(CLOCK_MONOTONIC);
	post_receive(qp);
	if (first)
		post_send(qp);
	for (int received = 0, sent = 0; received < EXCHANGES || sent < EXCHANGES;) {
		struct ibv_wc wc;
		if (!ibv_poll_cq(cq, 1, &wc))
			continue;
		MUST(wc.status == IBV_WC_SUCCESS);
		if (wc.opcode == IBV_WC_SEND) {
			sent++;
			continue;
		}
		post_receive(qp);
		if (++received < EXCHANGES || !first)
			post_send(qp);
	}
	return (microseconds(CLOCK_MONOTONIC) - start) / EXCHANGES / 2;
}

static void hold_server(void)
{
	rdma_listener();
	serve(RDMA_CM_EVENT_ESTABLISHED, WARM_UP);
	double before = resident_kib();
	struct rdma_cm_id *id = serve(RDMA_CM_EVENT_ESTABLISHED, count);
	tell((resident_kib() - before) / count);
	exchange(id->qp, 0);
	next_event(&id);
}

static void hold_client(void)
{
	struct rdma_cm_id *id = NULL;
	for (int i = 0; i < WARM_UP; i++)
		dial();
	double before = resident_kib(), start = microseconds(CLOCK_MONOTONIC);
	for (int i = 0; i < count; i++)
		id = dial();
	printf("connection_us %.2f\n", (microseconds(CLOCK_MONOTONIC) - start) / count);
	double own = (resident_kib() - before) / count, servers = hear();
	printf("kib_each %.2f\n", own > servers ? own : servers);
	printf("latency_us %.3f\n", exchange(id->qp, 1));
}

static void idle_client(void)
{
	struct rusage before, after;
	hold_client();
	/* The alarms set during the handshakes may still ring once. */
	sleep(6);
	getrusage(RUSAGE_SELF, &before);
	sleep(2);
	getrusage(RUSAGE_SELF, &after);
	/* This thread's own sleep is one switch. */
	printf("wakeups %ld\n", after.ru_nvcsw - before.ru_nvcsw - 1);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*server)(void), (*client)(void);
	} modes[] = {
		{"tcp", tcp_server, tcp_client},
		{"rdma", rdma_server, rdma_client},
		{"hold", hold_server, hold_client},
		{"idle", hold_server, idle_client},
	};
	for (size_t i = 0; argc == 4 && i < sizeof modes / sizeof *modes; i++) {
		count = atoi(argv[3]);
		if (strcmp(argv[1], modes[i].name) || count < 1 ||
		    inet_pton(AF_INET, argv[2], &server.sin_addr) != 1)
			continue;
		MUST(!pipe(news));
		pid_t child = fork();
		MUST(child >= 0);
		if (!child) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			modes[i].server();
			return 0;
		}
		close(news[1]);
		server.sin_port = hear();
		modes[i].client();
		kill(child, SIGKILL);
		waitpid(child, NULL, 0);
		return 0;
	}
	fprintf(stderr, "usage: connections tcp|rdma|hold|idle IPV4-ADDRESS COUNT\n");
	return 2;
}
