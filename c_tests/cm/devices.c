/* Devices, and what happens to ids when links, addresses and devices come and go. */
#include "connect.h"
#include "network.h"

SCENARIO(device_list, ANY)
{
	int count = 0;
	struct ibv_context **first = rdma_get_devices(&count), **second = rdma_get_devices(NULL);
	MUST(first && second);
	fact("at least one device, and NULL after the last", count > 0 && !first[count]);
	fact("the same contexts each time", !memcmp(first, second, count * sizeof *first));
	listen_on(RDMA_PS_TCP);
	bool listed = false;
	for (int i = 0; i < count; i++)
		listed |= first[i] == listener.id->verbs;
	fact("an id uses one of them", listed);
	rdma_free_devices(first);
	rdma_free_devices(second);
	fact("which outlives the lists", device_attr(&(struct end){.verbs = listener.id->verbs}).max_qp > 0);
}

static void connect_through(const char *text, int port)
{
	dial(&client, address(text, port));
	event(&listener);
	accepted(PLAIN);
	exchange(&client, &server);
}

/* Waits until the link's address can be bound, and leaves the end bound to it. */
static void bind_to_link(struct end *e, const struct link *link)
{
	open_end(e, RDMA_PS_TCP);
	for (long end = now_ms() + WAIT_MS; rdma_bind_addr(e->id, address(link->address, 0)); usleep(10000))
		MUST(now_ms() < end);
}

static void remove_device(struct end *e, const struct link *link)
{
	remove_link(link);
	event(e);
	SHOW("destroy", rdma_destroy_id(e->id));
}

SCENARIO(device_comes_and_goes, ANY | ALONE)
{
	static struct end extra = {.name = "id on the new device"};
	struct link link;
	name_link(&link);
	plan_device(&link);
	connected(PLAIN);
	add_link(&link);
	bind_to_link(&extra, &link);
	fact("another device", extra.id->verbs != client.id->verbs);
	remove_device(&extra, &link);
	no_event(&client);
	exchange(&client, &server);
}

SCENARIO(device_removed_under_a_listener, ANY | ALONE)
{
	struct link link;
	name_link(&link);
	plan_device(&link);
	add_link(&link);
	bind_to_link(&listener, &link);
	MUST(!rdma_listen(listener.id, 1));
	remove_device(&listener, &link);
}

SCENARIO(wildcard_listener_outlives_a_device, ANY | ALONE)
{
	static struct end extra = {.name = "id on the new device"};
	struct link link;
	name_link(&link);
	plan_device(&link);
	int port = listen_at("0.0.0.0", RDMA_PS_TCP);
	add_link(&link);
	bind_to_link(&extra, &link);
	remove_device(&extra, &link);
	no_event(&listener);
	connect_through(host, port);
}

SCENARIO(address_added_and_removed, ROCE | ALONE)
{
	struct link alias;
	name_link(&alias);
	open_end(&server, RDMA_PS_TCP);
	SHOW("bind before it exists", rdma_bind_addr(server.id, address(alias.address, 0)));
	MUST(shell("ip addr add %s/32 dev eth0", alias.address));
	bind_to_link(&listener, &alias);
	MUST(!rdma_listen(listener.id, 1));
	connect_through(alias.address, port_of(listener.id));
	MUST(shell("ip addr del %s/32 dev eth0", alias.address));
	no_event(&listener);
	open_end(&server, RDMA_PS_TCP);
	SHOW("bind once it is gone", rdma_bind_addr(server.id, address(alias.address, 0)));
}

static bool has_gid(const char *text)
{
	union ibv_gid wanted, gid;
	MUST(inet_pton(AF_INET6, text, &wanted) == 1);
	open_device(&client);
	for (int index = 0; !ibv_query_gid(client.verbs, 1, index, &gid); index++)
		if (!memcmp(&gid, &wanted, sizeof gid))
			return true;
	return false;
}

/* Duplicate address detection cannot begin until the link has a carrier. */
SCENARIO(tentative_address, ROCE | BUILT_IN | ALONE)
{
	const struct link link = {"late", "2001:db8:1::2"};
	MUST(shell("ip link add %1$s type veth peer name %1$sp && ip link set %1$s up && "
		   "ip addr add %2$s/64 dev %1$s", link.name, link.address));
	open_end(&server, RDMA_PS_TCP);
	SHOW("bind", rdma_bind_addr(server.id, address(link.address, 0)));
	fact("it has a GID", has_gid(link.address));
	MUST(shell("ip link set %sp up", link.name));
	bind_to_link(&listener, &link);
	printf("later bound to %s\n", address_text(rdma_get_local_addr(listener.id)));
}

SCENARIO(bond_fails_over, ROCE | ALONE | GUEST)
{
	struct link bond;
	name_link(&bond);
	plan_device(&bond);
	if (!shell("ip link add %s type bond mode active-backup fail_over_mac active", bond.name))
		skip("this kernel has no bonding");
	MUST(shell("ip link add %1$sa type veth peer name %1$sb && ip link set %1$sa master %1$s && "
		   "ip link set %1$sb master %1$s", bond.name));
	raise_link(&bond);
	bind_to_link(&client, &bond);
	MUST(shell("ip link set %1$s type bond active_slave %1$sb", bond.name));
	event(&client);
	SHOW("destroy", rdma_destroy_id(client.id));
	MUST(shell("ip link del %sa", bond.name));
	remove_link(&bond);
}
