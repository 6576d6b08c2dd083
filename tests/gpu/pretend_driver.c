/* The few calls of CUDA's driver that Baton makes, on host memory. It is compiled against the real cuda.h, so a wrong
 * name, argument or field in the caller shows. As on a GPU, a call needs a context, memory is out of reach until access
 * is set, and a copy may be late: here it happens only when its stream is waited for. */

#define _GNU_SOURCE
#include <cuda.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define GRANULARITY (2 << 20)
#define WIDE (1ULL << 40) /* in each handle, so that one which was cut to 32 bits is refused */

atomic_int held;          /* handles, reservations and mappings */
const char *failing = ""; /* the call that is refused */

static atomic_ullong streams;
static _Thread_local int contexts;
static _Thread_local struct { CUdeviceptr target, source; size_t size; CUstream stream; } pending;

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define ENTER if (!contexts) return CUDA_ERROR_INVALID_CONTEXT; if (!strcmp(failing, __func__)) return CUDA_ERROR_NOT_SUPPORTED

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : "CUDA_ERROR_INVALID_VALUE";
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    REQUIRE(!flags);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)(WIDE + device);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE((uintptr_t)context & WIDE);
    contexts++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER;
    contexts--;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    ENTER;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING && priority < 0);
    *stream = (CUstream)(WIDE + ++streams);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    ENTER;
    REQUIRE((uintptr_t)stream & WIDE);
    pending = (typeof(pending)){target, source, size, stream};
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER;
    REQUIRE(stream == pending.stream);
    memcpy((void *)pending.target, (void *)pending.source, pending.size);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *wish, unsigned long long flags) {
    ENTER;
    REQUIRE(size && size % GRANULARITY == 0 && !flags);
    REQUIRE(wish->type == CU_MEM_ALLOCATION_TYPE_PINNED && wish->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    REQUIRE(wish->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    REQUIRE(!wish->win32HandleMetaData && !wish->allocFlags.compressionType && !wish->allocFlags.usage);
    int descriptor = memfd_create("baton-window", MFD_CLOEXEC);
    REQUIRE(!ftruncate(descriptor, size));
    *handle = WIDE + descriptor;
    held++;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER;
    REQUIRE(handle & WIDE && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
    *(int *)shared = dup(handle - WIDE);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared, CUmemAllocationHandleType type) {
    ENTER;
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    int descriptor = dup((uintptr_t)shared);
    REQUIRE(descriptor >= 0);
    *handle = WIDE + descriptor;
    held++;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER;
    REQUIRE(handle & WIDE && !close(handle - WIDE));
    held--;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    ENTER;
    REQUIRE(!alignment && !hint && !flags);
    *address = (CUdeviceptr)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    held++;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    ENTER;
    REQUIRE(!munmap((void *)address, size));
    held--;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER;
    struct stat memory;
    REQUIRE(handle & WIDE && !fstat(handle - WIDE, &memory) && memory.st_size == size && !offset && !flags);
    REQUIRE(mmap((void *)address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle - WIDE, 0) != MAP_FAILED);
    held++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    ENTER;
    REQUIRE(mmap((void *)address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
    held--;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    ENTER;
    REQUIRE(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    REQUIRE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    REQUIRE(!mprotect((void *)address, size, PROT_READ | PROT_WRITE));
    return CUDA_SUCCESS;
}
