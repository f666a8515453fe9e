/* A link goes down, or an address is removed, under a connection. */
#include "crowd.h"
#include "network.h"

static struct end near = {.name = "near end", .with.few_retries = true}, far = {.name = "far end"};

/* `cut` and `mend` are commands, with the link's name and its address as arguments 1 and 2. */
static void survive(const char *cut, const char *mend)
{
	struct link link;
	name_link(&link);
	plan_device(&link);
	add_link(&link);
	join_at(host, &client, &server);
	join_at(link.address, &near, &far);
	exchange(&near, &far);
	post_recv(&far, 64);
	post_recv(&near, 64);
	MUST(shell(cut, link.name, link.address));

	/* Between two ends on one host it may still arrive. */
	post_send(&near, SEND, 64);
	fact("a send completes, well or badly", poll_within(&near, WAIT_MS));
	SHOW("disconnect", rdma_disconnect(near.id));
	fact("the receive is flushed", poll_within(&near, WAIT_MS) && near.wc.status == IBV_WC_WR_FLUSH_ERR);
	exchange(&client, &server);
	release(&near);
	release(&far);

	MUST(shell(mend, link.name, link.address));
	for (long end = now_ms() + WAIT_MS; port_attr(&near).state != IBV_PORT_ACTIVE; usleep(10000))
		MUST(now_ms() < end);
	join_at(link.address, &near, &far);
	exchange(&near, &far);
}

SCENARIO(link_goes_down, ANY | BUILT_IN | ALONE)
{
	survive("ip link set %1$s down", "ip link set %1$s up");
}

SCENARIO(address_is_removed, ANY | BUILT_IN | ALONE)
{
	survive("ip addr del %2$s/30 dev %1$s", "ip addr add %2$s/30 dev %1$s");
}
