/* How long scenarios run, their seeded choices, and what a process has in use. */
#include "measure.h"

#include <malloc.h>

#define STALL_LIMIT_S 60

static double setting(const char *name)
{
	const char *text = getenv(name);
	return text && *text ? atof(text) : 1;
}

long rounds(long usual)
{
	long scaled = usual * setting("ROBUST_SCALE");
	return scaled > 1 ? scaled : 1;
}

void progressed(void)
{
	alarm(STALL_LIMIT_S);
}

static __thread unsigned short state[3];

void choose_stream(long stream)
{
	uint64_t seed = ((uint64_t)setting("ROBUST_SEED") << 32 | stream) * 0x9e3779b97f4a7c15 >> 16;
	memcpy(state, &seed, sizeof state);
}

uint64_t random_bits(void)
{
	uint64_t high = jrand48(state);
	return high << 32 | (uint32_t)jrand48(state);
}

unsigned random_below(unsigned bound)
{
	return erand48(state) * bound;
}

int mapped_rings(void)
{
	char line[512];
	int count = 0;
	FILE *lines = fopen("/proc/self/maps", "r");
	MUST(lines);
	while (fgets(line, sizeof line, lines))
		count += strstr(line, "memfd:wirecm") != NULL;
	fclose(lines);
	return count;
}

bool falls_to(int (*measure)(void), int count)
{
	for (long end = now_ms() + WAIT_MS; measure() > count; usleep(5000))
		if (now_ms() > end)
			return false;
	return true;
}

long heap_bytes(void)
{
	struct mallinfo2 heap = mallinfo2();
	return heap.uordblks + heap.hblkhd;
}

void set_limit(int resource, rlim_t limit)
{
	struct rlimit limits;
	MUST(!getrlimit(resource, &limits));
	limits.rlim_cur = limit == RLIM_INFINITY ? limits.rlim_max : limit;
	MUST(!setrlimit(resource, &limits));
}

void set_port_range(int first, int last)
{
	FILE *range = fopen("/proc/sys/net/ipv4/ip_local_port_range", "w");
	MUST(range && fprintf(range, "%d %d\n", first, last) > 0 && !fclose(range));
}
