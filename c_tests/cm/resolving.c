/* Address and route resolution, options, and rdma_getaddrinfo. */
#include "connect.h"
#include "network.h"

/* On the test network's link, where nothing answers; and off it, with no route. */
#define SILENT_NEIGHBOUR "192.0.2.99"
#define UNROUTABLE "198.51.100.9"

SCENARIO(address_resolved, ANY)
{
	open_end(&client, RDMA_PS_TCP);
	SHOW("resolve", rdma_resolve_addr(client.id, NULL, address(host, 77), WAIT_MS));
	event(&client);
	printf("local %s peer %s port %d\n", address_text(rdma_get_local_addr(client.id)),
	       address_text(rdma_get_peer_addr(client.id)), ntohs(rdma_get_dst_port(client.id)));
	printf("port_num %d paths %d\n", client.id->port_num, client.id->route.num_paths);
	fact("has a device, a PD and a source port", client.id->verbs && client.id->pd && port_of(client.id));
	fact("the event has its id and no listener", client.last.id == client.id && !client.last.listen_id);
	SHOW("resolve again", rdma_resolve_addr(client.id, NULL, address(host, 77), WAIT_MS));
	SHOW("bind", rdma_bind_addr(client.id, address(host, 0)));
}

SCENARIO(resolve_from_a_source, ANY)
{
	open_end(&client, RDMA_PS_TCP);
	open_end(&server, RDMA_PS_TCP);
	SHOW("resolve", rdma_resolve_addr(client.id, address(host, 22101), address(host, 77), WAIT_MS));
	event(&client);
	printf("source port %d\n", port_of(client.id));
	SHOW("source in use", rdma_resolve_addr(server.id, address(host, 22101), address(host, 77), WAIT_MS));
	open_end(&server, RDMA_PS_TCP);
	SHOW("foreign source", rdma_resolve_addr(server.id, address(UNROUTABLE, 0), address(host, 77), WAIT_MS));
}

SCENARIO(resolve_across_families, ANY)
{
	open_end(&client, RDMA_PS_TCP);
	MUST(!rdma_bind_addr(client.id, address(host, 0)));
	SHOW("IPv6 from IPv4", rdma_resolve_addr(client.id, NULL, address(HOST6, 77), WAIT_MS));
	SHOW("IPv4 from IPv4", rdma_resolve_addr(client.id, NULL, address(host, 77), WAIT_MS));
	event(&client);
}

SCENARIO(resolve_from_the_wildcard, ANY)
{
	open_end(&client, RDMA_PS_TCP);
	MUST(!rdma_bind_addr(client.id, address("0.0.0.0", 22102)));
	resolve(&client, 77);
	printf("local %s port %d\n", address_text(rdma_get_local_addr(client.id)), port_of(client.id));
}

SCENARIO(no_route_to_the_address, ANY)
{
	open_end(&client, RDMA_PS_TCP);
	SHOW("resolve", rdma_resolve_addr(client.id, NULL, address(UNROUTABLE, 77), 500));
	no_event(&client);
	fact("has a device", client.id->verbs);
	SHOW("another address", rdma_resolve_addr(client.id, NULL, address(host, 77), WAIT_MS));
	event(&client);
}

SCENARIO(neighbour_does_not_answer, ROCE)
{
	open_end(&client, RDMA_PS_TCP);
	SHOW("resolve", rdma_resolve_addr(client.id, NULL, address(SILENT_NEIGHBOUR, 77), 300));
	event(&client);
}

/* Routes UNROUTABLE through a router whose Ethernet address, which ends in 0x99, is known. */
static void add_router(const char *family, const char *router)
{
	MUST(shell("ip neigh add %2$s lladdr 02:00:00:00:00:99 dev eth0 && "
		   "ip route replace " UNROUTABLE " via %1$s %2$s dev eth0", family, router));
}

SCENARIO(ipv4_through_an_ipv6_router, ROCE | BUILT_IN | ALONE)
{
	add_router("inet6", "fe80::99");
	open_end(&client, RDMA_PS_TCP);
	MUST(!rdma_resolve_addr(client.id, NULL, address(UNROUTABLE, 77), 300));
	event(&client);
}

SCENARIO(ethernet_address_of_a_distant_host, ROCE | BUILT_IN | ALONE)
{
	uint8_t mac[ETHERNET_LL_SIZE] = {0};
	add_router("inet", SILENT_NEIGHBOUR);
	open_device(&client);
	struct ibv_ah_attr path = path_to_host(&client);
	MUST(inet_pton(AF_INET6, "::ffff:" UNROUTABLE, &path.grh.dgid) == 1);
	SHOW_STATUS("resolve", -ibv_resolve_eth_l2_from_gid(client.verbs, &path, mac, NULL));
	fact("it is the router's", mac[0] == 2 && mac[5] == 0x99);
}

SCENARIO(destroy_while_resolving, ROCE)
{
	open_end(&client, RDMA_PS_TCP);
	MUST(!rdma_resolve_addr(client.id, NULL, address(SILENT_NEIGHBOUR, 77), 200));
	SHOW("destroy", rdma_destroy_id(client.id));
	event_within(&client, 200 + QUIET_MS);
}

SCENARIO(path_record, IB_CM)
{
	ready(RDMA_PS_TCP);
	const struct ibv_sa_path_rec *path = client.id->route.path_rec;
	const struct rdma_ib_addr *ends = &client.id->route.addr.addr.ibaddr;
	struct ibv_port_attr port = port_attr(&client);
	fact("GIDs are the id's", !memcmp(&path->sgid, &ends->sgid, 16) && !memcmp(&path->dgid, &ends->dgid, 16));
	fact("LIDs are the port's, if it has one", !port.lid || (ntohs(path->slid) == port.lid && ntohs(path->dlid) == port.lid));
	fact("MTU is the port's", path->mtu == port.active_mtu);
	printf("pkey %#x service level %d reversible %d\n", ntohs(path->pkey), path->sl, path->reversible);
}

SCENARIO(path_is_the_one_primary_path, IB_CM | BUILT_IN)
{
	requested(PLAIN);
	const struct ibv_sa_path_rec *ours = client.id->route.path_rec, *theirs = server.id->route.path_rec;
	printf("client: count %d flags %#x\n", ours->numb_path, ours->preference);
	printf("server: count %d flags %#x\n", theirs->numb_path, theirs->preference);
}

SCENARIO(ipv6_flow_label, ROCE)
{
	struct sockaddr_in6 *source = (struct sockaddr_in6 *)address(HOST6, 0);
	source->sin6_flowinfo = htonl(0xabcde);
	int port = listen_at(HOST6, RDMA_PS_TCP);
	open_end(&client, RDMA_PS_TCP);
	MUST(!rdma_bind_addr(client.id, (struct sockaddr *)source));
	resolve_to(&client, address(HOST6, port));
	printf("client's label %#x\n", ntohl(client.id->route.path_rec->flow_label));
	make_qp(&client);
	MUST(!rdma_connect(client.id, PLAIN));
	event(&listener);
	printf("server's label %#x\n", ntohl(server.id->route.path_rec->flow_label));
}

static int set_byte(struct end *e, int option, uint8_t value)
{
	return rdma_set_option(e->id, RDMA_OPTION_ID, option, &value, sizeof value);
}

SCENARIO(option_sizes, ANY)
{
	open_end(&client, RDMA_PS_TCP);
	SHOW("reuse as a byte", set_byte(&client, RDMA_OPTION_ID_REUSEADDR, 1));
	SHOW("one family as a byte", set_byte(&client, RDMA_OPTION_ID_AFONLY, 1));
	SHOW("ack timeout as an int", set_flag(client.id, RDMA_OPTION_ID_ACK_TIMEOUT, 14));
	SHOW("empty path", rdma_set_option(client.id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, client.buf, 0));
	SHOW("unknown IB option", rdma_set_option(client.id, RDMA_OPTION_IB, 99, client.buf, 4));
	open_end(&server, RDMA_PS_UDP);
	SHOW("ack timeout for datagrams", set_byte(&server, RDMA_OPTION_ID_ACK_TIMEOUT, 14));
}

static void show_options(const char *state, struct end *e)
{
	puts(state);
	SHOW("  reuse on", set_flag(e->id, RDMA_OPTION_ID_REUSEADDR, 1));
	SHOW("  reuse off", set_flag(e->id, RDMA_OPTION_ID_REUSEADDR, 0));
	SHOW("  one family", set_flag(e->id, RDMA_OPTION_ID_AFONLY, 1));
	SHOW("  tos", set_byte(e, RDMA_OPTION_ID_TOS, 0x20));
	SHOW("  ack timeout", set_byte(e, RDMA_OPTION_ID_ACK_TIMEOUT, 14));
}

SCENARIO(options_by_state, ANY)
{
	open_end(&client, RDMA_PS_TCP);
	show_options("idle", &client);
	MUST(!rdma_bind_addr(client.id, address(host, 0)));
	show_options("bound", &client);
	resolve(&client, listen_on(RDMA_PS_TCP));
	show_options("resolved", &client);
	show_options("listening", &listener);
}

SCENARIO(options_reach_the_qp, ROCE)
{
	open_end(&client, RDMA_PS_TCP);
	MUST(!set_byte(&client, RDMA_OPTION_ID_TOS, 0x48) && !set_byte(&client, RDMA_OPTION_ID_ACK_TIMEOUT, 19));
	resolve(&client, listen_on(RDMA_PS_TCP));
	make_qp(&client);
	MUST(!rdma_connect(client.id, PLAIN));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	MUST(!set_byte(&server, RDMA_OPTION_ID_ACK_TIMEOUT, 17));
	accepted(PLAIN);
	struct ibv_qp_attr ours = qp_attr(client.qp), theirs = qp_attr(server.qp);
	printf("client: timeout %d traffic class %#x\n", ours.timeout, ours.ah_attr.grh.traffic_class);
	printf("server: timeout %d traffic class %#x\n", theirs.timeout, theirs.ah_attr.grh.traffic_class);
}

static void show_side(const char *label, const struct sockaddr *side, socklen_t len)
{
	printf("  %s %s", label, address_text(side));
	if (side)
		printf(" port %d length %u", ntohs(((const struct sockaddr_in *)side)->sin_port), len);
	printf("\n");
}

static void look_up(const char *label, const char *node, const char *service, struct rdma_addrinfo *hints)
{
	struct rdma_addrinfo *info;
	errno = 0;
	int result = rdma_getaddrinfo(node, service, hints, &info);
	show_result(label, result);
	if (result)
		return;
	printf("  flags %#x family %d QP type %d port space %#x\n", info->ai_flags, info->ai_family,
	       info->ai_qp_type, info->ai_port_space);
	show_side("source", info->ai_src_addr, info->ai_src_len);
	show_side("destination", info->ai_dst_addr, info->ai_dst_len);
	rdma_freeaddrinfo(info);
}

#define HINTS(...) (&(struct rdma_addrinfo){__VA_ARGS__})

SCENARIO(getaddrinfo_active, ANY)
{
	look_up("no hints", host, "7471", NULL);
	look_up("IPv6", HOST6, "7471", HINTS(.ai_port_space = RDMA_PS_TCP));
	look_up("UDP port space", host, "7471", HINTS(.ai_port_space = RDMA_PS_UDP));
	look_up("UD", host, "7471", HINTS(.ai_qp_type = IBV_QPT_UD));
	look_up("IB port space", host, "7471", HINTS(.ai_port_space = RDMA_PS_IB, .ai_qp_type = IBV_QPT_RC));
	look_up("no service", host, NULL, HINTS(.ai_flags = RAI_NUMERICHOST | RAI_NOROUTE));
}

SCENARIO(getaddrinfo_passive, ANY)
{
	look_up("IPv4 wildcard", NULL, "7471", HINTS(.ai_flags = RAI_PASSIVE, .ai_family = AF_INET));
	look_up("IPv6 wildcard", NULL, "7471", HINTS(.ai_flags = RAI_PASSIVE | RAI_FAMILY, .ai_family = AF_INET6));
	look_up("an address", host, "7471", HINTS(.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP));
}

SCENARIO(getaddrinfo_from_hints, ANY)
{
	struct rdma_addrinfo hints = {.ai_family = AF_INET, .ai_qp_type = IBV_QPT_RC, .ai_port_space = RDMA_PS_TCP,
		.ai_src_addr = address(host, 5), .ai_src_len = sizeof(struct sockaddr_in)};
	look_up("source from the hints", host, "7471", &hints);
	hints.ai_dst_addr = address(host, 6);
	hints.ai_dst_len = sizeof(struct sockaddr_in);
	look_up("both from the hints", NULL, NULL, &hints);
}

SCENARIO(getaddrinfo_errors, ANY)
{
	look_up("nothing at all", NULL, NULL, NULL);
	look_up("not numeric", "no.such.name.invalid", "1", HINTS(.ai_flags = RAI_NUMERICHOST));
	look_up("unknown service", host, "no-such-service", NULL);
	look_up("wrong family", host, "1", HINTS(.ai_flags = RAI_FAMILY | RAI_NUMERICHOST, .ai_family = AF_INET6));
	rdma_freeaddrinfo(NULL);
}
