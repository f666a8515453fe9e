/* The files that describe the built-in devices, in the formats of Linux's sysfs. */
#include "view.h"

#include <dirent.h>
#include <errno.h>
#include <net/if.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/verbs.h>

#define CLASS "/sys/class/infiniband"
#define NODES "/dev/infiniband"
#define PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))

/* wirecm provides these. Without it there is nothing to show. */
#pragma weak ibv_get_device_list
#pragma weak ibv_free_device_list
#pragma weak ibv_open_device
#pragma weak ibv_close_device
#pragma weak ibv_query_device
#pragma weak ibv_query_port
#pragma weak ibv_query_pkey
#pragma weak _ibv_query_gid_ex

/* A pass over the tree in search of one path. */
struct walk {
	struct node *wanted;
	entry_sink *sink;
	void *argument;
	char directory[PATH_ROOM]; /* where the next file goes */
};

/* What follows `directory` in `path`: "" or "/...". NULL if the path lies elsewhere. */
static const char *below(const char *directory, const char *path)
{
	size_t length = strlen(directory);

	if (strncmp(directory, path, length) || (path[length] && path[length] != '/'))
		return NULL;
	return path + length;
}

static void add(struct walk *walk, const char *name, enum node_kind kind, const char *text)
{
	struct node *wanted = walk->wanted;
	char *path;
	const char *rest;

	if (asprintf(&path, "%s/%s", walk->directory, name) < 0)
		return;
	rest = below(wanted->path, path);
	if (rest && !*rest) {
		wanted->kind = kind;
		snprintf(wanted->text, sizeof(wanted->text), "%s", text);
	} else if (rest) {
		char *slash = strchr(rest + 1, '/');

		wanted->kind = NODE_DIRECTORY;
		if (slash)
			*slash = '\0';
		if (walk->sink)
			walk->sink(walk->argument, rest + 1, slash ? NODE_DIRECTORY : kind);
	}
	free(path);
}

PRINTF(3) static void file(struct walk *walk, const char *name, const char *format, ...)
{
	char text[sizeof(walk->wanted->text)];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	add(walk, name, NODE_FILE, text);
}

/* Moves to a directory, and says whether anything in it can matter. */
PRINTF(2) static bool enter(struct walk *walk, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(walk->directory, sizeof(walk->directory), format, arguments);
	va_end(arguments);
	return below(walk->directory, walk->wanted->path) || below(walk->wanted->path, walk->directory);
}

/* A GUID or a GID, as groups of four digits. */
static void identifier(struct walk *walk, const char *name, const void *value, size_t size)
{
	const uint8_t *bytes = value;
	char text[48], *end = text;

	for (size_t i = 0; i < size; i += 2)
		end += sprintf(end, "%02x%02x%c", bytes[i], bytes[i + 1], i + 2 < size ? ':' : '\n');
	add(walk, name, NODE_FILE, text);
}

static const char *row(char name[PATH_ROOM], const char *table, int index)
{
	snprintf(name, PATH_ROOM, "%s/%d", table, index);
	return name;
}

static void rate(struct walk *walk, const struct ibv_port_attr *port)
{
	/* Both fields are single bits, in this order. Speeds are in Mb/s for one lane. */
	static const int lanes[] = {1, 4, 8, 12, 2};
	static const struct {
		int speed;
		const char *name;
	} speeds[] = {{2500, "SDR"},  {5000, "DDR"},  {10000, "QDR"}, {10000, "FDR10"},
		      {14000, "FDR"}, {25000, "EDR"}, {50000, "HDR"}, {100000, "NDR"}};
	int width = lanes[ffs(port->active_width | 0x10) - 1];
	int speed = ffs(port->active_speed | 0x80) - 1;
	int total = width * speeds[speed].speed;

	file(walk, "rate", "%d%s Gb/sec (%dX %s)\n", total / 1000, total % 1000 ? ".5" : "", width,
	     speeds[speed].name);
}

/* Programs read the table a file at a time, so asking for all of it each time would be quadratic. */
static bool gid_matters(struct walk *walk, const char *device, int number, int index)
{
	static const char *const tables[] = {"gids", "gid_attrs/types", "gid_attrs/ndevs"};

	for (size_t i = 0; i < sizeof(tables) / sizeof(*tables); i++)
		if (enter(walk, CLASS "/%s/ports/%d/%s/%d", device, number, tables[i], index))
			return true;
	return enter(walk, CLASS "/%s/device/net", device);
}

static void gid(struct walk *walk, struct ibv_context *context, int number, int index)
{
	const char *device = context->device->name;
	char name[PATH_ROOM], netdev[IF_NAMESIZE];
	struct ibv_gid_entry entry = {0};
	bool used = !ibv_query_gid_ex(context, number, index, &entry, 0);
	bool named = used && if_indextoname(entry.ndev_ifindex, netdev);
	const char *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2\n" : "IB/RoCE v1\n";

	enter(walk, CLASS "/%s/ports/%d", device, number);
	identifier(walk, row(name, "gids", index), &entry.gid, sizeof(entry.gid));
	add(walk, row(name, "gid_attrs/types", index), NODE_FILE, used ? type : "");
	file(walk, row(name, "gid_attrs/ndevs", index), "%s%s", named ? netdev : "", named ? "\n" : "");
	/* Programs take the first name here for the way to a peer, which loopback is not. */
	if (named && strcmp(netdev, "lo") && enter(walk, CLASS "/%s/device/net/%s", device, netdev))
		file(walk, "ifindex", "%u\n", entry.ndev_ifindex);
}

static void port(struct walk *walk, struct ibv_context *context, int number)
{
	static const char *const states[] = {"NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"};
	static const char *const physical_states[] = {
		"<unknown>", "Sleep", "Polling", "Disabled", "PortConfigurationTraining",
		"LinkUp", "LinkErrorRecovery", "Phy Test"};
	struct ibv_port_attr attr;
	char name[PATH_ROOM];

	if (ibv_query_port(context, number, &attr))
		return;
	enter(walk, CLASS "/%s/ports/%d", context->device->name, number);
	file(walk, "state", "%d: %s\n", attr.state, states[attr.state % 6]);
	file(walk, "phys_state", "%d: %s\n", attr.phys_state, physical_states[attr.phys_state % 8]);
	file(walk, "link_layer", attr.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet\n" : "InfiniBand\n");
	file(walk, "lid", "0x%x\n", attr.lid);
	file(walk, "lid_mask_count", "%d\n", attr.lmc);
	file(walk, "sm_lid", "0x%x\n", attr.sm_lid);
	file(walk, "sm_sl", "%d\n", attr.sm_sl);
	file(walk, "cap_mask", "0x%08x\n", attr.port_cap_flags);
	rate(walk, &attr);
	for (int index = 0; index < attr.pkey_tbl_len; index++) {
		__be16 pkey;

		if (!ibv_query_pkey(context, number, index, &pkey))
			file(walk, row(name, "pkeys", index), "0x%04x\n", be16toh(pkey));
	}
	for (int index = 0; index < attr.gid_tbl_len; index++)
		if (gid_matters(walk, context->device->name, number, index))
			gid(walk, context, number, index);
}

static void describe(struct walk *walk, struct ibv_context *context)
{
	const struct ibv_device *device = context->device;
	struct ibv_device_attr attr;

	if (ibv_query_device(context, &attr))
		return;
	file(walk, "node_type", "%d: %s\n", device->node_type, device->node_type == IBV_NODE_RNIC ? "RNIC" : "CA");
	file(walk, "node_desc", "%s\n", device->name);
	file(walk, "fw_ver", "%s\n", attr.fw_ver);
	identifier(walk, "node_guid", &attr.node_guid, sizeof(attr.node_guid));
	identifier(walk, "sys_image_guid", &attr.sys_image_guid, sizeof(attr.sys_image_guid));
	file(walk, "device/numa_node", "-1\n");
	for (int number = 1; number <= attr.phys_port_cnt; number++)
		port(walk, context, number);
}

static void devices(struct walk *walk)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	for (struct ibv_device **device = list; device && *device; device++) {
		struct ibv_context *context;

		enter(walk, NODES);
		add(walk, "rdma_cm", NODE_DEVICE, "");
		add(walk, (*device)->dev_name, NODE_DEVICE, "");
		if (enter(walk, CLASS "/%s", (*device)->name) && (context = ibv_open_device(*device))) {
			describe(walk, context);
			ibv_close_device(context);
		}
	}
	if (list)
		ibv_free_device_list(list);
}

/* Whether the kernel's own directory has a device, whose name begins with `prefix`. */
static bool kernel_has(const char *directory, const char *prefix)
{
	DIR *entries = NEXT(opendir)(directory);
	struct dirent *entry = NULL;

	while (entries && (entry = NEXT(readdir)(entries)))
		if (entry->d_name[0] != '.' && !strncmp(entry->d_name, prefix, strlen(prefix)))
			break;
	if (entries)
		NEXT(closedir)(entries);
	return entry;
}

/* The library cannot be asked: the caller may be the system's libibverbs, with its lock held. */
static bool devices_are_built_in(void)
{
	const char *backend = secure_getenv("WIRECM_BACKEND") ?: "";

	if (!ibv_get_device_list || strcasestr(backend, "kernel"))
		return false;
	return strcasestr(backend, "soft") || !(kernel_has(CLASS, "") || kernel_has(NODES, "uverbs"));
}

static bool normalise(const char *path, char normal[PATH_ROOM])
{
	char *end = normal;

	if (strlen(path) >= PATH_ROOM)
		return false;
	while (*(path += strspn(path, "/"))) {
		size_t length = strcspn(path, "/");

		if (length == 2 && !strncmp(path, "..", 2)) {
			end = memrchr(normal, '/', end - normal) ?: normal;
		} else if (length != 1 || *path != '.') {
			*end++ = '/';
			end = mempcpy(end, path, length);
		}
		path += length;
	}
	*end = '\0';
	return true;
}

bool look_up(const char *path, struct node *node, entry_sink *sink, void *argument)
{
	struct walk walk;
	int saved_errno, cancellation;
	bool ours;

	if (!path || *path != '/' || !strstr(path, "/infiniband") || !normalise(path, node->path) ||
	    !(below(CLASS, node->path) || below(NODES, node->path)))
		return false;
	saved_errno = errno;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	ours = devices_are_built_in();
	if (ours) {
		walk = (struct walk){.wanted = node, .sink = sink, .argument = argument};
		node->kind = NODE_MISSING;
		devices(&walk);
	}
	pthread_setcancelstate(cancellation, NULL);
	errno = saved_errno;
	return ours;
}
