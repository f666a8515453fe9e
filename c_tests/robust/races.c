/* Threads that create, connect, migrate, disconnect and destroy at random, while others take the events. */
#include <stdatomic.h>

#include "crowd.h"
#include "network.h"

enum { CHANNELS = 2, READERS = 4, WORKERS = 4, LISTENERS = 2, SLOTS = 24 };

/* A place for an id. The locks keep only the rules that the manual sets for a program. */
struct slot {
	/* Held to create, migrate or destroy the id. Those wait for readers, so readers only try it. */
	pthread_mutex_t life;
	/* Held to create, use or destroy its QP. */
	pthread_mutex_t qp;
	struct rdma_cm_id *_Atomic id;
	bool dying;
	atomic_int port, established, disconnected;
};

static struct rdma_event_channel *channels[CHANNELS];
static struct slot slots[SLOTS], listeners[LISTENERS];
static atomic_long connections, strays, repeats, internal_errors;

/* Any call may find that the peer or another thread has been quicker. EIO stands for a panic. */
static void attempt(int result)
{
	internal_errors += result && errno == EIO;
}

static struct rdma_event_channel *any_channel(void)
{
	return channels[random_below(CHANNELS)];
}

static void occupy(struct slot *slot, struct rdma_cm_id *id)
{
	id->context = slot;
	slot->established = slot->disconnected = slot->dying = 0;
	slot->id = id;
}

static void vacate(struct slot *slot)
{
	pthread_mutex_lock(&slot->qp);
	slot->dying = true;
	drop_qp(slot->id);
	pthread_mutex_unlock(&slot->qp);
	drop(slot->id);
	slot->id = NULL;
}

/* False if there is no place for the request's id. */
static bool answer(struct rdma_cm_id *id)
{
	for (struct slot *slot = slots; slot < slots + SLOTS; slot++) {
		if (pthread_mutex_trylock(&slot->life))
			continue;
		bool vacant = !slot->id;
		if (vacant) {
			occupy(slot, id);
			attempt(random_below(8) ? add_qp(id) || rdma_accept(id, &usual_terms) : rdma_reject(id, NULL, 0));
		}
		pthread_mutex_unlock(&slot->life);
		if (vacant)
			return true;
	}
	return false;
}

static void react(struct slot *slot, const struct rdma_cm_event *ev)
{
	strays += slot->id != ev->id;
	pthread_mutex_lock(&slot->qp);
	if (ev->event == RDMA_CM_EVENT_ESTABLISHED) {
		repeats += slot->established++ > 0;
		connections++;
		progressed();
	} else if (ev->event == RDMA_CM_EVENT_DISCONNECTED) {
		repeats += slot->disconnected++ > 0;
		attempt(rdma_disconnect(ev->id));
	} else if (ev->event == RDMA_CM_EVENT_ADDR_RESOLVED) {
		attempt(rdma_resolve_route(ev->id, WAIT_MS));
	} else if (ev->event == RDMA_CM_EVENT_ROUTE_RESOLVED && !slot->dying) {
		attempt(add_qp(ev->id) || rdma_connect(ev->id, &usual_terms));
	}
	pthread_mutex_unlock(&slot->qp);
}

static void *read_events(void *number)
{
	choose_stream((long)number);
	for (struct rdma_cm_event *ev;; pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL)) {
		MUST(!rdma_get_cm_event(channels[(long)number % CHANNELS], &ev));
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
		struct rdma_cm_id *unwanted = NULL;
		if (ev->event != RDMA_CM_EVENT_CONNECT_REQUEST)
			react(ev->id->context, ev);
		else if (!answer(ev->id))
			unwanted = ev->id;
		MUST(!rdma_ack_cm_event(ev));
		if (unwanted)
			drop(unwanted);
	}
	return NULL;
}

static void start_connecting(struct slot *slot)
{
	struct sockaddr_in to = host_at(listeners[random_below(LISTENERS)].port);
	struct rdma_cm_id *id;
	MUST(!rdma_create_id(any_channel(), &id, NULL, RDMA_PS_TCP));
	occupy(slot, id);
	MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&to, WAIT_MS));
}

static void post_and_poll(struct slot *slot)
{
	struct ibv_wc done[8];
	pthread_mutex_lock(&slot->qp);
	struct ibv_qp *qp = slot->id->qp;
	if (qp) {
		attempt(errno = ibv_post_recv(qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}));
		attempt(errno = ibv_post_send(qp, &SEND, &(struct ibv_send_wr *){0}));
		MUST(ibv_poll_cq(qp->send_cq, COUNT(done), done) >= 0);
	}
	pthread_mutex_unlock(&slot->qp);
}

static void disturb_connection(struct slot *slot)
{
	unsigned choice = random_below(8);
	if (!slot->id) {
		if (choice < 3)
			start_connecting(slot);
	} else if (choice < 2) {
		MUST(!rdma_migrate_id(slot->id, any_channel()));
	} else if (choice < 3) {
		attempt(rdma_disconnect(slot->id));
	} else if (choice < 6) {
		post_and_poll(slot);
	} else {
		vacate(slot);
	}
}

static void start_listening(struct slot *slot)
{
	slot->id = new_listener(any_channel(), 0, 0);
	slot->port = port_of(slot->id);
}

static void disturb_listener(struct slot *slot)
{
	/* Linux mislays the requests that are queued for a listener that migrates. */
	if (on_built_in_devices() && random_below(2)) {
		MUST(!rdma_migrate_id(slot->id, any_channel()));
		return;
	}
	vacate(slot);
	start_listening(slot);
}

static void *work(void *number)
{
	choose_stream((long)number);
	for (long wanted = rounds(2000); connections < wanted; usleep(random_below(400))) {
		bool listening = !random_below(50);
		struct slot *slot = listening ? &listeners[random_below(LISTENERS)] : &slots[random_below(SLOTS)];
		pthread_mutex_lock(&slot->life);
		(listening ? disturb_listener : disturb_connection)(slot);
		pthread_mutex_unlock(&slot->life);
	}
	return NULL;
}

static void vacate_all(struct slot *first, int count)
{
	for (struct slot *slot = first; slot < first + count; slot++) {
		pthread_mutex_lock(&slot->life);
		if (slot->id)
			vacate(slot);
		pthread_mutex_unlock(&slot->life);
	}
}

SCENARIO(threads_race, ANY)
{
	pthread_t threads[READERS + WORKERS];
	choose_stream(COUNT(threads));
	for (int i = 0; i < CHANNELS; i++)
		channels[i] = new_channel();
	for (int i = 0; i < LISTENERS; i++)
		start_listening(&listeners[i]);
	for (long i = 0; i < READERS + WORKERS; i++)
		MUST(!pthread_create(&threads[i], NULL, i < READERS ? read_events : work, (void *)i));
	for (int i = READERS; i < READERS + WORKERS; i++)
		MUST(!pthread_join(threads[i], NULL));
	vacate_all(listeners, LISTENERS);
	vacate_all(slots, SLOTS);
	printf("events for destroyed ids: %ld\nevents that came twice: %ld\ninternal errors: %ld\n", strays, repeats,
	       internal_errors);
	fact("the channels are empty", !readable(channels[0]->fd, QUIET_MS) && !readable(channels[1]->fd, 0));
	for (int i = 0; i < READERS; i++)
		MUST(!pthread_cancel(threads[i]) && !pthread_join(threads[i], NULL));
	for (int i = 0; i < CHANNELS; i++)
		rdma_destroy_event_channel(channels[i]);
	connect_to_self();
}
