/* A second copy of the library in this process. It shares nothing with the first, so to that it is
 * another process; and unlike the first it is not needed by the program, so it may be unloaded. */
#pragma once
#include <dlfcn.h>

void *load_twin(void);

/* The copy's function of that name. */
#define IN(twin, function) ((typeof(&function))dlsym(twin, #function))
