/* Several processes and users in one network namespace. */
#include "connect.h"
#include "process.h"

static bool as_second_user;

static void change_user_if_asked(void)
{
	if (as_second_user)
		become_second_user();
}

static int bind_new(enum rdma_port_space ps, const char *text, int port, int reuse)
{
	open_end(&client, ps);
	MUST(!set_flag(client.id, RDMA_OPTION_ID_REUSEADDR, reuse));
	return rdma_bind_addr(client.id, address(text, port));
}

static int first_port;

static void hold_ports(void)
{
	change_user_if_asked();
	MUST(!bind_new(RDMA_PS_TCP, host, first_port, 0));
	MUST(!bind_new(RDMA_PS_UDP, "0.0.0.0", first_port + 1, 0));
	MUST(!bind_new(RDMA_PS_IB, host, first_port + 2, 1));
	tell(0);
	hear();
}

static void compete_for_ports(int port)
{
	first_port = port;
	pid_t holder = spawn(hold_ports);
	hear();
	SHOW("the same port", bind_new(RDMA_PS_TCP, host, port, 0));
	SHOW("wildcard over it", bind_new(RDMA_PS_TCP, "0.0.0.0", port, 0));
	SHOW("on another address", bind_new(RDMA_PS_TCP, HOST6, port, 0));
	SHOW("in another port space", bind_new(RDMA_PS_UDP, host, port, 0));
	SHOW("under its wildcard", bind_new(RDMA_PS_UDP, host, port + 1, 0));
	SHOW("a reusable port, without reuse", bind_new(RDMA_PS_IB, host, port + 2, 0));
	SHOW("a reusable port", bind_new(RDMA_PS_IB, host, port + 2, 1));
	SHOW("listen on it", rdma_listen(client.id, 1));
	kill_child(holder);
	SHOW("the same port once the holder is killed", bind_new(RDMA_PS_TCP, host, port, 0));
}

SCENARIO(ports_are_shared_between_processes, ANY)
{
	compete_for_ports(22301);
}

SCENARIO(ports_are_shared_between_users, ANY)
{
	need_second_user();
	as_second_user = true;
	compete_for_ports(22311);
}

static void bind_low_ports(void)
{
	become_second_user();
	SHOW("user, port 1023", bind_new(RDMA_PS_TCP, host, 1023, 0));
	SHOW("user, datagram port 1023", bind_new(RDMA_PS_UDP, "0.0.0.0", 1023, 0));
	SHOW("user, port 1024", bind_new(RDMA_PS_TCP, host, 1024, 0));
}

SCENARIO(privileged_ports, ANY)
{
	need_second_user();
	await_exit(spawn(bind_low_ports));
	SHOW("root, port 1023", bind_new(RDMA_PS_TCP, host, 1023, 0));
}

/* Accepts one connection, and tells the parent where its buffer is. */
static void serve(void)
{
	change_user_if_asked();
	tell(listen_at("0.0.0.0", RDMA_PS_TCP));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	make_qp(&server);
	strcpy(server.buf + 64, "the server's secret");
	post_recv(&server, 64);
	MUST(!rdma_accept(server.id, PLAIN));
	expect(&server, RDMA_CM_EVENT_ESTABLISHED);
	tell(server.mr->rkey);
	hear();
}

static uint32_t server_key;

static pid_t connect_to_child(void (*body)(void))
{
	pid_t child = spawn(body);
	dial(&client, address(host, hear()));
	event(&client);
	server_key = hear();
	return child;
}

/* A forked child's buffer has the same address as the parent's copy of it. */
static struct ibv_send_wr at_child(enum ibv_wr_opcode opcode, size_t offset)
{
	return (struct ibv_send_wr){.opcode = opcode, .wr.rdma = {(uintptr_t)server.buf + offset, server_key}};
}

static void serve_and_report(void)
{
	serve();
	completion(&server);
	printf("server: received \"%s\", and was written \"%s\"\n", server.buf, server.buf + 128);
}

static void talk_to_a_child(void)
{
	pid_t child = connect_to_child(serve_and_report);
	post_send(&client, at_child(IBV_WR_RDMA_READ, 64), 32);
	completion(&client);
	post_send(&client, at_child(IBV_WR_RDMA_WRITE, 128), 32);
	completion(&client);
	strcpy(client.buf, "thank you");
	post_send(&client, SEND, 10);
	completion(&client);
	tell(0);
	await_exit(child);
	event(&client);
}

SCENARIO(connection_between_processes, ANY)
{
	talk_to_a_child();
}

SCENARIO(connection_between_users, ANY)
{
	need_second_user();
	as_second_user = true;
	talk_to_a_child();
}

SCENARIO(peer_is_killed, ANY)
{
	pid_t child = connect_to_child(serve);
	post_recv(&client, 64);
	kill_child(child);
	event(&client);
	SHOW("disconnect", rdma_disconnect(client.id));
	completion(&client);
}

static void take_a_request(void)
{
	tell(listen_on(RDMA_PS_TCP));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	tell(0);
	hear();
}

SCENARIO(peer_is_killed_before_it_accepts, IB_CM)
{
	pid_t child = spawn(take_a_request);
	int port = hear();
	dial(&client, address(host, port));
	hear();
	kill_child(child);
	event(&client);
	dial(&client, address(host, port));
	event(&client);
}

static void serve_datagrams(void)
{
	tell(listen_on(RDMA_PS_UDP));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	make_qp(&server);
	post_recv(&server, 100);
	MUST(!rdma_accept(server.id, PLAIN));
	hear();
	completion(&server);
}

SCENARIO(datagram_between_processes, IB_CM)
{
	const struct rdma_ud_param *peer = &client.last.param.ud;
	pid_t child = spawn(serve_datagrams);
	ready_for(&client, address(host, hear()), RDMA_PS_UDP);
	MUST(!rdma_connect(client.id, PLAIN));
	event(&client);
	post_send(&client, datagram(&client, peer->ah_attr, peer->qp_num, peer->qkey), 25);
	completion(&client);
	tell(0);
	await_exit(child);
}

static void join_group(struct end *e)
{
	open_end(e, RDMA_PS_UDP);
	MUST(!rdma_bind_addr(e->id, address(host, 0)));
	make_qp(e);
	MUST(!rdma_join_multicast(e->id, address("239.1.2.1", 0), NULL));
	expect(e, RDMA_CM_EVENT_MULTICAST_JOIN);
}

static void hear_the_group(void)
{
	join_group(&server);
	post_recv(&server, 100);
	tell(0);
	completion(&server);
}

SCENARIO(multicast_between_processes, IB_CM | BUILT_IN)
{
	const struct rdma_ud_param *group = &client.last.param.ud;
	pid_t child = spawn(hear_the_group);
	join_group(&client);
	hear();
	post_send(&client, datagram(&client, group->ah_attr, group->qp_num, group->qkey), 25);
	await_exit(child);
}

static void use_inherited_channel(void)
{
	SHOW("child, new id on the parent's channel", rdma_create_id(client.channel, &listener.id, NULL, RDMA_PS_TCP));
	SHOW("child, listen on the parent's id", rdma_listen(client.id, 1));
}

SCENARIO(forked_child_disturbs_nothing, ANY)
{
	connected(PLAIN);
	await_exit(spawn(use_inherited_channel));
	no_event(&server);
	exchange(&client, &server);
}
