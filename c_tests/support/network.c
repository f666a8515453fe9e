/* Changing the test network. */
#include "network.h"

#include <stdarg.h>

bool shell(const char *format, ...)
{
	char command[512];
	va_list arguments;
	int start = snprintf(command, sizeof command, "unset LD_PRELOAD; PATH=$PATH:/usr/sbin:/sbin; exec >&2; ");
	va_start(arguments, format);
	vsnprintf(command + start, sizeof command - start, format, arguments);
	va_end(arguments);
	return system(command) == 0;
}

bool on_built_in_devices(void)
{
	const char *backend = getenv("WIRECM_BACKEND");
	return backend ? !strcmp(backend, "soft") : access("/dev/infiniband/rdma_cm", F_OK) != 0;
}

static const char *kind_under_test(void)
{
	const char *kind = getenv("WIRECM_DEVICES");
	return kind ? kind : "roce";
}

/* An earlier scenario's link may still be on its way out, so each takes a name and a subnet of its own. */
void name_link(struct link *link)
{
	unsigned number = getpid() % 32768;
	snprintf(link->name, sizeof link->name, "extra%u", number);
	snprintf(link->address, sizeof link->address, "198.%u.%u.%u", 18 + number / 16384, number / 64 % 256,
		 number % 64 * 4 + 1);
}

void plan_device(const struct link *link)
{
	char devices[64];
	if (!on_built_in_devices())
		return;
	snprintf(devices, sizeof devices, "%s:eth0,%s:%s", kind_under_test(), kind_under_test(), link->name);
	MUST(!setenv("WIRECM_DEVICES", devices, 1));
}

void raise_link(const struct link *link)
{
	const char *driver = strcmp(kind_under_test(), "iwarp") ? "rxe" : "siw";
	MUST(shell("ip addr add %s/30 dev %s && ip link set %s up", link->address, link->name, link->name));
	if (!on_built_in_devices())
		MUST(shell("rdma link add x%s type %s netdev %s", link->name, driver, link->name));
}

void add_link(const struct link *link)
{
	MUST(shell("ip link add %1$s type veth peer name %1$sp && ip link set %1$sp up", link->name));
	raise_link(link);
}

void remove_link(const struct link *link)
{
	MUST(shell("ip link del %s &", link->name));
}
