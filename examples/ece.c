/*
 * Plays both ends of two connections: the first is refused with a reason, and the second agrees on
 * ECE options.
 *
 *   cc -o ece ece.c $(pkg-config --cflags --libs wirecm) && ./ece LOCAL_ADDRESS
 */
#include <stdio.h>
#include <stdlib.h>

#include <rdma/rdma_cma.h>

#define VENDOR 0xabcdef
#define SERVER_OPTIONS 0x5
#define CONSUMER_REJECT 28

static struct rdma_event_channel *client_channel, *server_channel;

static void check(int failed, const char *what)
{
    if (failed) {
        perror(what);
        exit(1);
    }
}

static struct rdma_cm_event *expect(struct rdma_event_channel *channel,
                                    enum rdma_cm_event_type kind)
{
    struct rdma_cm_event *event;

    check(rdma_get_cm_event(channel, &event), "rdma_get_cm_event");
    if (event->event != kind) {
        fprintf(stderr, "unexpected %s, status %d\n", rdma_event_str(event->event), event->status);
        exit(1);
    }
    return event;
}

static void add_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr attr = {
        .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
    };

    check(rdma_create_qp(id, NULL, &attr), "rdma_create_qp");
}

/* Sends a request with an offer, and returns the id that it makes on the server's side. */
static struct rdma_cm_id *request(struct rdma_cm_id **client, struct rdma_cm_id *listener)
{
    const struct ibv_ece offer = {.vendor_id = VENDOR, .options = 0x7};

    check(rdma_create_id(client_channel, client, NULL, RDMA_PS_TCP), "rdma_create_id");
    check(rdma_resolve_addr(*client, NULL, rdma_get_local_addr(listener), 2000), "resolve");
    rdma_ack_cm_event(expect(client_channel, RDMA_CM_EVENT_ADDR_RESOLVED));
    check(rdma_resolve_route(*client, 2000), "rdma_resolve_route");
    rdma_ack_cm_event(expect(client_channel, RDMA_CM_EVENT_ROUTE_RESOLVED));
    add_qp(*client);
    check(rdma_connect_ece(*client, NULL, &offer), "rdma_connect_ece");

    struct rdma_cm_event *event = expect(server_channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_cm_id *server = event->id;

    rdma_ack_cm_event(event);
    return server;
}

static void refuse(struct rdma_cm_id *listener)
{
    struct rdma_cm_id *client, *server = request(&client, listener);
    uint8_t len;

    check(rdma_reject(server, "busy", 4, CONSUMER_REJECT), "rdma_reject");

    struct rdma_cm_event *event = expect(client_channel, RDMA_CM_EVENT_REJECTED);
    const char *data = rdma_consumer_reject_data(client, event, &len);

    printf("%s: \"%.*s\"\n", rdma_reject_msg(client, event->status), len, data ? data : "");
    rdma_ack_cm_event(event);
    rdma_destroy_ep(client);
    rdma_destroy_ep(server);
}

static void agree(struct rdma_cm_id *listener)
{
    struct rdma_cm_id *client, *server = request(&client, listener);
    struct ibv_ece ece;

    /* Read the offer before making the QP, and answer in the same vendor's name. */
    check(rdma_get_remote_ece(server, &ece), "rdma_get_remote_ece");
    ece.options &= ece.vendor_id == VENDOR ? SERVER_OPTIONS : 0;
    add_qp(server);
    check(rdma_accept_ece(server, NULL, &ece), "rdma_accept_ece");
    rdma_ack_cm_event(expect(client_channel, RDMA_CM_EVENT_ESTABLISHED));
    rdma_ack_cm_event(expect(server_channel, RDMA_CM_EVENT_ESTABLISHED));

    check(rdma_get_remote_ece(client, &ece), "rdma_get_remote_ece");
    printf("connected: vendor %#x, options %#x\n", ece.vendor_id, ece.options);
    check(rdma_disconnect(client), "rdma_disconnect");
    rdma_destroy_ep(client);
    rdma_destroy_ep(server);
}

int main(int argc, char **argv)
{
    struct rdma_addrinfo hints = {.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP}, *local;
    struct rdma_cm_id *listener;
    uint32_t caps;

    if (argc != 2) {
        fprintf(stderr, "usage: %s LOCAL_ADDRESS\n", argv[0]);
        return 2;
    }
    client_channel = rdma_create_event_channel();
    server_channel = rdma_create_event_channel();
    check(!client_channel || !server_channel, "rdma_create_event_channel");
    if (rdma_getaddrinfo(argv[1], "0", &hints, &local)) {
        fprintf(stderr, "%s is not an address\n", argv[1]);
        return 2;
    }
    check(rdma_create_id(server_channel, &listener, NULL, RDMA_PS_TCP), "rdma_create_id");
    check(rdma_bind_addr(listener, local->ai_src_addr), "rdma_bind_addr");
    check(rdma_listen(listener, 0), "rdma_listen");
    rdma_freeaddrinfo(local);

    /* A wildcard or loopback listener is on no device in particular. */
    if (listener->verbs) {
        check(rdma_query_port_caps(listener->verbs, listener->port_num, &caps), "port caps");
        puts(caps & RDMA_CORE_CAP_IB_CM ? "the port carries ECE" : "the port carries no ECE");
    }
    refuse(listener);
    agree(listener);

    rdma_destroy_id(listener);
    rdma_destroy_event_channel(server_channel);
    rdma_destroy_event_channel(client_channel);
    return 0;
}
