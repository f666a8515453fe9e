/* Ids, port spaces and local addresses. */
#include <ifaddrs.h>
#include <infiniband/ib.h>

#include "connect.h"

static struct rdma_cm_id *new_id(enum rdma_port_space ps)
{
	open_end(&server, ps);
	return server.id;
}

static int bind_new(enum rdma_port_space ps, const char *text, int port)
{
	return rdma_bind_addr(new_id(ps), address(text, port));
}

static void show_addresses(struct end *e)
{
	printf("%s: local %s peer %s\n", e->name, address_text(rdma_get_local_addr(e->id)),
	       address_text(rdma_get_peer_addr(e->id)));
}

static void connect_to(struct sockaddr *destination)
{
	dial(&client, destination);
	event(&listener);
	accepted(PLAIN);
	exchange(&client, &server);
}

static void connect_and_show(const char *text, int port)
{
	connect_to(address(text, port));
	show_addresses(&client);
	show_addresses(&server);
}

SCENARIO(new_id, ANY)
{
	const enum rdma_port_space spaces[] = {RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB};
	for (size_t i = 0; i < COUNT(spaces); i++) {
		struct rdma_cm_id *id = new_id(spaces[i]);
		printf("port space %#x: QP type %d port %d port_num %d paths %d\n", id->ps, id->qp_type,
		       port_of(id), id->port_num, id->route.num_paths);
		fact("  has its channel and context", id->channel == server.channel && id->context == &server);
		fact("  has a device, PD or QP", id->verbs || id->pd || id->qp);
	}
	SHOW("unknown port space", rdma_create_id(server.channel, &server.id, NULL, 0x999));
}

SCENARIO(port_spaces_are_separate, ANY)
{
	const enum rdma_port_space spaces[] = {RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB};
	for (size_t i = 0; i < COUNT(spaces); i++) {
		printf("port space %#x\n", spaces[i]);
		SHOW("  bind", bind_new(spaces[i], "0.0.0.0", 22001));
		SHOW("  bind again", bind_new(spaces[i], "0.0.0.0", 22001));
	}
}

SCENARIO(ipoib_port_space_needs_infiniband, ROCE | IWARP)
{
	SHOW("bind", bind_new(RDMA_PS_IPOIB, host, 0));
}

SCENARIO(ephemeral_ports, ANY)
{
	int ports[40];
	bool distinct = true, in_range = true;
	for (size_t i = 0; i < COUNT(ports); i++) {
		MUST(!bind_new(RDMA_PS_TCP, host, 0));
		ports[i] = port_of(server.id);
		in_range &= ports[i] >= 32768 && ports[i] <= 60999;
		for (size_t j = 0; j < i; j++)
			distinct &= ports[i] != ports[j];
	}
	fact("distinct", distinct);
	fact("in the host's ephemeral range", in_range);
	SHOW("bind to one of them", bind_new(RDMA_PS_TCP, host, ports[0]));
}

SCENARIO(one_port_on_two_addresses, ANY)
{
	SHOW("IPv4", bind_new(RDMA_PS_TCP, host, 22002));
	SHOW("IPv6", bind_new(RDMA_PS_TCP, HOST6, 22002));
	SHOW("IPv6 again", bind_new(RDMA_PS_TCP, HOST6, 22002));
	SHOW("wildcard", bind_new(RDMA_PS_TCP, "0.0.0.0", 22003));
	SHOW("an address under the wildcard", bind_new(RDMA_PS_TCP, host, 22003));
	SHOW("wildcard again", bind_new(RDMA_PS_TCP, "0.0.0.0", 22003));
}

SCENARIO(failed_bind_leaves_the_id_idle, ANY)
{
	MUST(!bind_new(RDMA_PS_TCP, host, 22004));
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	SHOW("port in use", rdma_bind_addr(id, address(host, 22004)));
	SHOW("a new id, foreign IPv6 address", bind_new(RDMA_PS_TCP, "2001:db8::99", 0));
	SHOW("bad family", rdma_bind_addr(id, &(struct sockaddr){.sa_family = AF_UNIX}));
	SHOW("free port", rdma_bind_addr(id, address(host, 22005)));
	printf("bound to %s port %d\n", address_text(rdma_get_local_addr(id)), port_of(id));
}

SCENARIO(reuse_needs_both_ids, ANY)
{
	MUST(!bind_new(RDMA_PS_TCP, host, 22006));
	MUST(!set_flag(new_id(RDMA_PS_TCP), RDMA_OPTION_ID_REUSEADDR, 1));
	SHOW("only the second reuses", rdma_bind_addr(server.id, address(host, 22006)));
	SHOW("another port", rdma_bind_addr(server.id, address(host, 22007)));
	SHOW("only the first reuses", bind_new(RDMA_PS_TCP, host, 22007));
}

SCENARIO(listen_twice, ANY)
{
	open_end(&listener, RDMA_PS_TCP);
	MUST(!rdma_bind_addr(listener.id, address(host, 0)));
	SHOW("backlog 0", rdma_listen(listener.id, 0));
	SHOW("again", rdma_listen(listener.id, 4));
	SHOW("bind", rdma_bind_addr(listener.id, address(host, 0)));
	SHOW("resolve", rdma_resolve_addr(listener.id, NULL, address(host, UNUSED_PORT), 100));
	SHOW("accept on the listener", rdma_accept(listener.id, PLAIN));
	SHOW("reject on the listener", rdma_reject(listener.id, NULL, 0));
}

SCENARIO(listener_is_no_connection, IB_CM)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
	int mask;
	listen_on(RDMA_PS_TCP);
	SHOW("attributes for a QP", rdma_init_qp_attr(listener.id, &attr, &mask));
	SHOW("disconnect", rdma_disconnect(listener.id));
	no_event(&listener);
}

SCENARIO(wildcard_listener, ANY)
{
	connect_and_show(host, listen_at("0.0.0.0", RDMA_PS_TCP));
	fact("the listener has a device", listener.id->verbs);
	fact("both ends share a device context", server.id->verbs == client.id->verbs);
}

SCENARIO(ipv6, ANY)
{
	connect_and_show(HOST6, listen_at(HOST6, RDMA_PS_TCP));
}

static int listen_on_any6(int only_ipv6)
{
	open_end(&listener, RDMA_PS_TCP);
	MUST(!set_flag(listener.id, RDMA_OPTION_ID_AFONLY, only_ipv6));
	MUST(!rdma_bind_addr(listener.id, address("::", 0)));
	MUST(!rdma_listen(listener.id, 4));
	return port_of(listener.id);
}

SCENARIO(dual_stack_listener, IB_CM)
{
	int port = listen_on_any6(0);
	connect_and_show(HOST6, port);
	connect_and_show(host, port);
}

SCENARIO(dual_stack_is_the_default, IB_CM)
{
	connect_and_show(host, listen_at("::", RDMA_PS_TCP));
}

SCENARIO(ipv6_only_listener, IB_CM)
{
	int port = listen_on_any6(1);
	dial(&client, address(host, port));
	event(&client);
	connect_and_show(HOST6, port);
}

SCENARIO(ipv6_only_shares_its_port_with_ipv4, ANY)
{
	MUST(!set_flag(new_id(RDMA_PS_TCP), RDMA_OPTION_ID_AFONLY, 1));
	SHOW("IPv6 wildcard", rdma_bind_addr(server.id, address("::", 22008)));
	SHOW("IPv4 wildcard", bind_new(RDMA_PS_TCP, "0.0.0.0", 22008));
	SHOW("IPv6 address", bind_new(RDMA_PS_TCP, HOST6, 22008));
}

SCENARIO(ipv4_listener_refuses_ipv6, IB_CM)
{
	dial(&client, address(HOST6, listen_at("0.0.0.0", RDMA_PS_TCP)));
	event(&client);
	no_event(&listener);
}

SCENARIO(bound_but_not_listening, IB_CM)
{
	MUST(!bind_new(RDMA_PS_TCP, host, 0));
	dial(&client, address(host, port_of(server.id)));
	event(&client);
}

SCENARIO(listener_in_another_port_space, IB_CM)
{
	dial(&client, address(host, listen_on(RDMA_PS_UDP)));
	event(&client);
	no_event(&listener);
}

SCENARIO(two_listeners_on_one_port, ANY)
{
	static struct end other = {.name = "IPv6 listener"};
	open_end(&listener, RDMA_PS_TCP);
	open_end(&other, RDMA_PS_TCP);
	MUST(!rdma_bind_addr(listener.id, address(host, 22009)) && !rdma_listen(listener.id, 1));
	MUST(!rdma_bind_addr(other.id, address(HOST6, 22009)) && !rdma_listen(other.id, 1));
	dial(&client, address(HOST6, 22009));
	event(&other);
	no_event(&listener);
	dial(&client, address(host, 22009));
	event(&listener);
}

static struct sockaddr_in6 link_local_address(void)
{
	struct ifaddrs *all, *a;
	MUST(!getifaddrs(&all));
	for (a = all; a; a = a->ifa_next)
		if (!strcmp(a->ifa_name, "eth0") && a->ifa_addr && a->ifa_addr->sa_family == AF_INET6 &&
		    ((struct sockaddr_in6 *)a->ifa_addr)->sin6_scope_id)
			break;
	MUST(a);
	struct sockaddr_in6 found = *(struct sockaddr_in6 *)a->ifa_addr;
	freeifaddrs(all);
	return found;
}

SCENARIO(link_local, IB_CM)
{
	struct sockaddr_in6 local = link_local_address();
	open_end(&listener, RDMA_PS_TCP);
	SHOW("bind", rdma_bind_addr(listener.id, (struct sockaddr *)&local));
	MUST(!rdma_listen(listener.id, 1));
	local.sin6_port = rdma_get_src_port(listener.id);
	connect_to((struct sockaddr *)&local);
	fact("the client keeps the scope", client.id->route.addr.dst_sin6.sin6_scope_id == local.sin6_scope_id);
}

SCENARIO(link_local_without_a_scope, ANY)
{
	struct sockaddr_in6 local = link_local_address();
	local.sin6_scope_id = 0;
	SHOW("bind", rdma_bind_addr(new_id(RDMA_PS_TCP), (struct sockaddr *)&local));
}

SCENARIO(loopback, ANY | BUILT_IN)
{
	connect_and_show("127.0.0.1", listen_at("127.0.0.1", RDMA_PS_TCP));
	connect_and_show("::1", listen_at("::", RDMA_PS_TCP));
}

SCENARIO(af_ib_wildcard, ANY)
{
	struct sockaddr_ib any = {.sib_family = AF_IB, .sib_pkey = 0xffff,
		.sib_sid = htobe64(RDMA_IB_IP_PS_TCP + 22010), .sib_sid_mask = ~0ULL};
	SHOW("bind", rdma_bind_addr(new_id(RDMA_PS_TCP), (struct sockaddr *)&any));
	printf("family %d port %d\n", rdma_get_local_addr(server.id)->sa_family, port_of(server.id));
	SHOW("IPv4 on the same port", bind_new(RDMA_PS_TCP, host, 22010));
}

static int tcp_socket = -1;

static int bind_tcp_socket(int port)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	MUST(fd >= 0);
	if (bind(fd, address(host, port), sizeof(struct sockaddr_in)))
		return -1;
	tcp_socket = fd;
	return 0;
}

SCENARIO(tcp_port_of_a_listener, ANY)
{
	open_end(&listener, RDMA_PS_TCP);
	MUST(!rdma_bind_addr(listener.id, address(host, 22011)) && !rdma_listen(listener.id, 1));
	SHOW("TCP socket on the listener's port", bind_tcp_socket(22011));
	close(tcp_socket);
	MUST(!rdma_destroy_id(listener.id));
	SHOW("TCP socket after the listener is gone", bind_tcp_socket(22011));
}

SCENARIO(tcp_port_of_a_bound_id, ANY)
{
	MUST(!bind_new(RDMA_PS_TCP, host, 22012));
	SHOW("TCP socket on an RDMA_PS_TCP port", bind_tcp_socket(22012));
	MUST(!bind_new(RDMA_PS_UDP, host, 22013));
	SHOW("TCP socket on an RDMA_PS_UDP port", bind_tcp_socket(22013));
}

SCENARIO(port_held_by_a_tcp_socket, ANY)
{
	MUST(!bind_tcp_socket(22014));
	SHOW("bind and listen", bind_new(RDMA_PS_TCP, host, 22014) ?: rdma_listen(server.id, 1));
}
