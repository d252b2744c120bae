/* A test double for the documented CUDA *driver* API, backed by host memory.
 *
 * It lets real pycuda, cuda-bindings or ctypes code run without a GPU, and it is strict
 * about the mistakes that matter in an inference server:
 *   - a call from a thread with no current context fails with 201;
 *   - a copy that leaves its device allocation fails with 1;
 *   - copies and kernels run only when their stream is synchronized;
 *   - a kernel's error is sticky: all later work fails with it;
 *   - after fork(), a child of a process that called cuInit gets 3.
 * An empty CUDA_VISIBLE_DEVICES hides the device, as it does with the real driver.
 * A "device pointer" is an ordinary address, so a fake engine can read it with ctypes.
 * It does not run TensorRT: that needs the CUDA runtime, which refuses a stand-in driver.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, BAD_VALUE = 1, NO_MEMORY = 2, NOT_INIT = 3, NO_DEVICE = 100, BAD_DEVICE = 101, BAD_CONTEXT = 201 };
enum { NOT_READY = 600, ILLEGAL_ADDRESS = 700, NOT_IN_CAPTURE = 900 };
typedef struct Block { char *base; size_t size; struct Block *next; } Block;
typedef struct { int ms; } Event;
typedef struct Work { void *dst; const void *src; size_t size; int (*kernel)(void); Event *event; struct Work *next; } Work;
typedef struct { Work *queue, *captured; int capturing; } Stream;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block *blocks;
static pid_t owner;
static char primary;
static atomic_int pushed, handles, sticky, clock_ms, copies, graph_launches; /* over all threads */
static __thread void *stack[64];
static __thread int depth;

#define NEED_INIT if (owner != getpid()) return NOT_INIT
#define NEED_CONTEXT NEED_INIT; if (!depth) return BAD_CONTEXT
#define NEED_HEALTH NEED_CONTEXT; if (sticky) return sticky

static size_t setting(const char *name, size_t usual) { return getenv(name) ? atol(getenv(name)) : usual; }
static int in_bounds(const char *p, size_t n) {
    int found = 0;
    pthread_mutex_lock(&lock);
    for (Block *b = blocks; b; b = b->next) found |= p >= b->base && p + n <= b->base + b->size;
    pthread_mutex_unlock(&lock);
    return found;
}
static int allocate(void **out, size_t n) {
    NEED_HEALTH;
    if (!n) return BAD_VALUE;
    if (posix_memalign(out, 256, n)) return NO_MEMORY;
    memset(*out, 0xCD, n);
    Block *b = malloc(sizeof *b);
    pthread_mutex_lock(&lock);
    *b = (Block){*out, n, blocks};
    blocks = b;
    pthread_mutex_unlock(&lock);
    return OK;
}
static void append(Work **list, Work work) {
    while (*list) list = &(*list)->next;
    *(*list = malloc(sizeof work)) = work;
    (*list)->next = NULL;
}
static void discard(Work *list) {
    for (Work *next; list; list = next) { next = list->next; free(list); }
}
static int enqueue(Stream *stream, Work work) {
    NEED_HEALTH;
    if (!stream) return BAD_VALUE; /* The default stream would serialize every context. */
    append(stream->capturing ? &stream->captured : &stream->queue, work);
    return OK;
}
static int drain(Stream *stream) {
    Work *list = stream->queue;
    stream->queue = NULL;
    for (Work *w = list; w && !sticky; w = w->next) {
        if (w->kernel) sticky = w->kernel();
        else if (w->event) w->event->ms = ++clock_ms;
        else if (in_bounds(w->dst, w->size) && in_bounds(w->src, w->size)) memmove(w->dst, w->src, w->size);
        else sticky = ILLEGAL_ADDRESS;
    }
    discard(list);
    return sticky;
}
static int release(void *base) {
    NEED_CONTEXT;
    int status = BAD_VALUE;
    pthread_mutex_lock(&lock);
    for (Block **p = &blocks; *p; p = &(*p)->next)
        if ((*p)->base == base) { Block *b = *p; *p = b->next; free(base); free(b); status = OK; break; }
    pthread_mutex_unlock(&lock);
    return status;
}
/* Both ends must be the driver's: a copy from pageable memory would not be asynchronous. */
static int copy(void *dst, const void *src, size_t n, Stream *stream) {
    NEED_HEALTH;
    if (!in_bounds(dst, n) || !in_bounds(src, n)) return BAD_VALUE;
    copies++;
    return enqueue(stream, (Work){.dst = dst, .src = src, .size = n});
}

/* Not CUDA: hooks for tests. A fake engine queues its work as a kernel, which returns an error code. */
int double_launch(Stream *stream, int (*kernel)(void)) { return enqueue(stream, (Work){.kernel = kernel}); }
int double_is_capturing(Stream *stream) { return stream->capturing; }
void double_delay(int ms) { clock_ms += ms; }
void double_pass_time(int ms) { clock_ms += ms; }
int double_copies(void) { return copies; }
int double_graph_launches(void) { return graph_launches; }
int double_holds(const void *address, size_t n) { return in_bounds(address, n); }
int double_context_depth(void) { return depth; }
int double_pushed_contexts(void) { return pushed; }
int double_live_handles(void) { return handles; } /* streams, events and graphs */
int double_initialized(void) { return owner == getpid(); }
int double_live_allocations(void) {
    int n = 0;
    pthread_mutex_lock(&lock);
    for (Block *b = blocks; b; b = b->next) n++;
    pthread_mutex_unlock(&lock);
    return n;
}

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !*visible) return NO_DEVICE;
    if (!owner) owner = getpid();
    NEED_INIT;
    return OK;
}
int cuDriverGetVersion(int *v) { *v = setting("CUDA_DOUBLE_DRIVER", 99000); return OK; }
int cuGetErrorString(int code, const char **s) {
    *s = code == BAD_CONTEXT ? "invalid device context" : code == NOT_INIT ? "initialization error"
       : code == NO_DEVICE ? "no CUDA-capable device is detected" : code == NO_MEMORY ? "out of memory"
       : code == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
       : code == BAD_VALUE ? "invalid argument" : code ? "error from the test double" : "no error";
    return OK;
}
int cuGetErrorName(int code, const char **s) { return cuGetErrorString(code, s); }

/* One device that describes itself like an 8 GB Jetson Orin, or with CUDA_DOUBLE_DISCRETE like a card. */
int cuDeviceGetCount(int *n) { NEED_INIT; *n = 1; return OK; }
int cuDeviceGet(int *d, int i) { NEED_INIT; *d = 0; return i ? BAD_DEVICE : OK; }
int cuDeviceGetName(char *s, int n, int d) { NEED_INIT; snprintf(s, n, "Test double"); return OK; }
int cuDeviceTotalMem_v2(size_t *n, int d) { NEED_INIT; *n = setting("CUDA_DOUBLE_MIB", 7620) << 20; return OK; }
int cuDeviceComputeCapability(int *major, int *minor, int d) { NEED_INIT; *major = 8; *minor = 7; return OK; }
int cuDeviceGetAttribute(int *v, int a, int d) {
    NEED_INIT; /* 16 multiprocessors, 18 integrated, 19 can map host memory, 41 unified addressing, 75/76 capability */
    int sm = setting("CUDA_DOUBLE_SM", 87);
    *v = a == 75 ? sm / 10 : a == 76 ? sm % 10 : a == 18 ? !getenv("CUDA_DOUBLE_DISCRETE") : a == 19 || a == 41;
    if (a == 16) *v = setting("CUDA_DOUBLE_MULTIPROCESSORS", 8);
    return OK;
}

int cuDevicePrimaryCtxRetain(void **c, int d) { NEED_INIT; *c = &primary; return OK; }
int cuDevicePrimaryCtxRelease_v2(int d) { NEED_INIT; return OK; }
int cuCtxPushCurrent_v2(void *c) {
    NEED_INIT;
    if (!c || depth == 64) return BAD_VALUE;
    stack[depth++] = c;
    pushed++;
    return OK;
}
int cuCtxPopCurrent_v2(void **c) { NEED_CONTEXT; depth--; pushed--; if (c) *c = stack[depth]; return OK; }
int cuCtxSetCurrent(void *c) { NEED_INIT; if (depth) cuCtxPopCurrent_v2(NULL); return c ? cuCtxPushCurrent_v2(c) : OK; }
int cuCtxGetCurrent(void **c) { NEED_INIT; *c = depth ? stack[depth - 1] : NULL; return OK; }
int cuCtxCreate_v2(void **c, unsigned flags, int d) { NEED_INIT; return cuCtxPushCurrent_v2(*c = malloc(1)); }
int cuCtxCreate_v4(void **c, void *options, unsigned flags, int d) { return cuCtxCreate_v2(c, flags, d); }
int cuCtxDetach(void *c) { return cuCtxPopCurrent_v2(NULL); }
int cuCtxGetDevice(int *d) { NEED_CONTEXT; *d = 0; return OK; }

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    NEED_CONTEXT;
    *available = setting("CUDA_DOUBLE_FREE_MIB", 3072) << 20;
    return cuDeviceTotalMem_v2(total, 0);
}
int cuMemAlloc_v2(void **p, size_t n) { return allocate(p, n); }
int cuMemHostAlloc(void **p, size_t n, unsigned flags) { return allocate(p, n); }
int cuMemAllocHost_v2(void **p, size_t n) { return allocate(p, n); }
int cuMemFree_v2(void *p) { return release(p); }
int cuMemFreeHost(void *p) { return release(p); }
int cuMemHostGetDevicePointer_v2(void **d, void *h, unsigned flags) {
    NEED_CONTEXT;
    *d = h;
    return in_bounds(h, 1) ? OK : BAD_VALUE;
}
int cuMemcpyHtoDAsync_v2(void *d, const void *h, size_t n, Stream *s) { return copy(d, h, n, s); }
int cuMemcpyDtoHAsync_v2(void *h, const void *d, size_t n, Stream *s) { return copy(h, d, n, s); }

int cuStreamCreate(Stream **s, unsigned flags) { NEED_HEALTH; *s = calloc(1, sizeof **s); handles++; return OK; }
int cuStreamSynchronize(Stream *s) { NEED_HEALTH; return s->capturing ? NOT_IN_CAPTURE : drain(s); }
int cuStreamDestroy_v2(Stream *s) { NEED_CONTEXT; discard(s->queue); free(s); handles--; return OK; }

/* Time passes by one millisecond for each event that is reached. */
int cuEventCreate(Event **e, unsigned flags) { NEED_HEALTH; *e = calloc(1, sizeof **e); handles++; return OK; }
int cuEventRecord(Event *e, Stream *s) { e->ms = 0; return enqueue(s, (Work){.event = e}); }
int cuEventDestroy_v2(Event *e) { NEED_CONTEXT; free(e); handles--; return OK; }
int cuEventElapsedTime_v2(float *ms, Event *start, Event *end) {
    NEED_HEALTH;
    *ms = end->ms - start->ms;
    return start->ms && end->ms ? OK : NOT_READY;
}
/* The name that cuda-python for CUDA 11 asks for. */
int cuEventElapsedTime(float *ms, Event *start, Event *end) { return cuEventElapsedTime_v2(ms, start, end); }

int cuStreamBeginCapture_v2(Stream *s, int mode) { NEED_HEALTH; s->capturing = 1; return OK; }
int cuStreamEndCapture(Stream *s, Work ***graph) {
    NEED_HEALTH;
    *(*graph = malloc(sizeof **graph)) = s->captured;
    s->captured = NULL, s->capturing = 0, handles++;
    return OK;
}
int cuGraphInstantiateWithFlags(Work ***executable, Work **graph, unsigned long long flags) {
    NEED_HEALTH;
    *executable = calloc(1, sizeof **executable), handles++;
    for (Work *w = *graph; w; w = w->next) append(*executable, *w);
    return OK;
}
int cuGraphLaunch(Work **executable, Stream *s) {
    NEED_HEALTH;
    graph_launches++;
    for (Work *w = *executable; w; w = w->next) enqueue(s, *w);
    return OK;
}
int cuGraphDestroy(Work **graph) { discard(*graph); free(graph); handles--; return OK; }
int cuGraphExecDestroy(Work **executable) { return cuGraphDestroy(executable); }

/* cuda-bindings looks functions up by their unversioned names. */
int cuGetProcAddress_v2(const char *name, void **fn, int version, uint64_t flags, int *status) {
    Dl_info self;
    char versioned[128];
    if (version > (int)setting("CUDA_DOUBLE_DRIVER", 99000)) { *fn = NULL; return BAD_VALUE; }
    dladdr((void *)cuInit, &self);
    void *lib = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    if (!(*fn = dlsym(lib, versioned))) *fn = dlsym(lib, name);
    if (status) *status = *fn ? 0 : 1;
    return OK;
}
