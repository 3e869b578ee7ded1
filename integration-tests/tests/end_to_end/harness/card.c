// A Vulkan driver that passes everything on to the software one in REAL_DRIVER, but calls it a discrete GPU and
// fails as one does. It is lost while the file `lost` exists, and has CARD_BYTES of memory if that is set.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4, DISCRETE_GPU = 2, MOST_ALLOCATIONS = 4096 };

// The starts of VkPhysicalDeviceProperties, VkPhysicalDeviceProperties2 and VkMemoryAllocateInfo.
struct Properties { uint32_t versions[2], ids[2], type; };
struct Properties2 { uint32_t tag; void *next; struct Properties properties; };
struct Allocation { uint32_t tag; void *next; uint64_t size; };

typedef void *(*Lookup)(void *, const char *);
static Lookup real_device_lookup;
static void (*real_properties)(void *, struct Properties *), (*real_properties2)(void *, struct Properties2 *);
static int (*real_wait_for)(void *, void *, uint64_t), (*real_allocate)(void *, struct Allocation *, void *, uint64_t *);
static void (*real_release)(void *, uint64_t, void *);
static struct { uint64_t handle, size; } allocations[MOST_ALLOCATIONS];

static void properties(void *device, struct Properties *out) {
    real_properties(device, out);
    out->type = DISCRETE_GPU;
}

static void properties2(void *device, struct Properties2 *out) {
    real_properties2(device, out);
    out->properties.type = DISCRETE_GPU;
}

static int wait_for(void *device, void *semaphores, uint64_t timeout) {
    int result = real_wait_for(device, semaphores, timeout);
    return access("lost", F_OK) == 0 ? DEVICE_LOST : result;
}

static int allocate(void *device, struct Allocation *wanted, void *callbacks, uint64_t *handle) {
    uint64_t used = wanted->size;
    int slot = -1;
    for (int i = 0; i < MOST_ALLOCATIONS; i++) {
        used += allocations[i].size;
        if (allocations[i].size == 0) slot = i;
    }
    const char *limit = getenv("CARD_BYTES");
    if (slot < 0 || (limit && used > strtoull(limit, NULL, 10))) return OUT_OF_DEVICE_MEMORY;
    int result = real_allocate(device, wanted, callbacks, handle);
    if (result == 0) allocations[slot].handle = *handle, allocations[slot].size = wanted->size;
    return result;
}

static void release(void *device, uint64_t handle, void *callbacks) {
    for (int i = 0; i < MOST_ALLOCATIONS; i++) {
        if (allocations[i].handle == handle) allocations[i].size = 0;
    }
    real_release(device, handle, callbacks);
}

static void *device_lookup(void *device, const char *name);

static void *intercept(const char *name, void *real) {
#define REPLACE(function, own) \
    if (real && (!strcmp(name, function) || !strcmp(name, function "KHR"))) return real_##own = real, own
    REPLACE("vkGetDeviceProcAddr", device_lookup);
    REPLACE("vkGetPhysicalDeviceProperties", properties);
    REPLACE("vkGetPhysicalDeviceProperties2", properties2);
    REPLACE("vkWaitSemaphores", wait_for);
    REPLACE("vkAllocateMemory", allocate);
    REPLACE("vkFreeMemory", release);
    return real;
}

static void *device_lookup(void *device, const char *name) {
    return intercept(name, real_device_lookup(device, name));
}

static void *real_symbol(const char *name) {
    return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_NOW), name);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    return intercept(name, ((Lookup)real_symbol("vk_icdGetInstanceProcAddr"))(instance, name));
}

// Later versions of the interface look functions up in a way that would pass this driver by.
int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    if (*version > 3) *version = 3;
    return ((int (*)(uint32_t *))real_symbol("vk_icdNegotiateLoaderICDInterfaceVersion"))(version);
}
