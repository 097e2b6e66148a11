// Stands in for a GPU under the real CUDA build of torch. Preloaded, it answers for CUDA's runtime
// and driver: memory is the host's, and a kernel computes nothing but takes KERNEL_MS of a
// queue that runs behind the host.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define SUCCEEDS(name, ...) \
  cudaError_t name(__VA_ARGS__) { return cudaSuccess; }
#define GIVES(value, name, ...)   \
  cudaError_t name(__VA_ARGS__) { \
    *out = (value);               \
    return cudaSuccess;           \
  }

static const size_t kTotalBytes = (size_t)1 << 30;
static const double kKernelMs = KERNEL_MS;

static size_t used_bytes, most_bytes;
static double busy_until_ms;
static long kernels, copies, records, waits, calls_in_capture;
static int is_capturing;

long fake_kernels(void) { return kernels; }
long fake_copies(void) { return copies; }
long fake_records(void) { return records; }
long fake_waits(void) { return waits; }
long fake_calls_in_capture(void) { return calls_in_capture; }
void fake_capture(int on) { is_capturing = on; }

static double now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static double queue_end_ms(void) {
  const double now = now_ms();
  return busy_until_ms > now ? busy_until_ms : now;
}

static cudaError_t wait_until(double ms) {
  ++waits;
  while (now_ms() < ms) nanosleep(&(struct timespec){0, 20000}, NULL);
  return cudaSuccess;
}

static cudaError_t launch(void) {
  ++kernels;
  busy_until_ms = queue_end_ms() + kKernelMs;
  return cudaSuccess;
}

void fake_queue(double ms) { busy_until_ms = queue_end_ms() + ms; }

// Devices

GIVES(1, cudaGetDeviceCount, int* out)
GIVES(0, cudaGetDevice, int* out)
GIVES(13000, cudaDriverGetVersion, int* out)
GIVES(1024, cudaDeviceGetAttribute, int* out, enum cudaDeviceAttr attribute, int device)
SUCCEEDS(cudaSetDevice, int device)
SUCCEEDS(cudaGetLastError, void)
SUCCEEDS(cudaPeekAtLastError, void)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* out, int device) {
  *out = (struct cudaDeviceProp){.name = "Stand-in",
                                 .totalGlobalMem = kTotalBytes,
                                 .sharedMemPerBlock = 49152,
                                 .warpSize = 32,
                                 .maxThreadsPerBlock = 1024,
                                 .maxThreadsDim = {1024, 1024, 64},
                                 .maxGridSize = {2147483647, 65535, 65535},
                                 .major = 9,
                                 .multiProcessorCount = 8,
                                 .maxThreadsPerMultiProcessor = 2048};
  memset(&out->uuid, 0x22, sizeof out->uuid);
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return 0;
}

// torch asks before each use of cuBLAS, and wants any answer but null.
int cuCtxGetCurrent(void** context) { return *context = &used_bytes, 0; }

// To word its out-of-memory error, torch looks up every driver function that it knows.
static int unsupported(void) { return cudaErrorNotSupported; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* status) {
  *function = unsupported;
  *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Memory. A block's size lies in the page before it.

cudaError_t cudaMalloc(void** out, size_t bytes) {
  if (bytes > kTotalBytes - used_bytes) return cudaErrorMemoryAllocation;
  char* pages =
      mmap(NULL, bytes + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  used_bytes += *(size_t*)pages = bytes;
  if (used_bytes > most_bytes) most_bytes = used_bytes;
  *out = pages + 4096;
  return cudaSuccess;
}

cudaError_t cudaFree(void* block) {
  if (block == NULL) return cudaSuccess;
  size_t* pages = (size_t*)((char*)block - 4096);
  used_bytes -= *pages;
  munmap(pages, *pages + 4096);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = kTotalBytes - used_bytes;
  *total_bytes = kTotalBytes;
  return cudaSuccess;
}

GIVES(calloc(1, bytes), cudaHostAlloc, void** out, size_t bytes, unsigned flags)
GIVES((struct cudaPointerAttributes){.type = cudaMemoryTypeHost}, cudaPointerGetAttributes,
      struct cudaPointerAttributes* out, const void* block)
SUCCEEDS(cudaMemsetAsync, void* block, int value, size_t bytes, cudaStream_t stream)

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  ++copies;
  calls_in_capture += is_capturing && kind == cudaMemcpyDeviceToHost;
  memmove(to, from, bytes);
  return cudaSuccess;
}

// The asynchronous allocator's pool, which here keeps nothing in reserve.

GIVES(NULL, cudaDeviceGetDefaultMemPool, cudaMemPool_t* out, int device)
SUCCEEDS(cudaMemPoolSetAttribute, cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void* value)
cudaError_t cudaMallocAsync(void** out, size_t bytes, cudaStream_t stream) {
  return cudaMalloc(out, bytes);
}
cudaError_t cudaFreeAsync(void* block, cudaStream_t stream) { return cudaFree(block); }

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void* out) {
  const int is_peak =
      attribute == cudaMemPoolAttrReservedMemHigh || attribute == cudaMemPoolAttrUsedMemHigh;
  *(size_t*)out = is_peak ? most_bytes : used_bytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attribute,
                                           void* out) {
  *(size_t*)out = 0;
  return cudaSuccess;
}

// cuBLAS, whose workspace torch allocates.

int cublasCreate_v2(void** handle) { return *handle = malloc(1), 0; }
int cublasSetStream_v2(void) { return 0; }
int cublasSetWorkspace_v2(void) { return 0; }
int cublasSetMathMode(void) { return 0; }
int cublasSgemm_v2(void) { return launch(); }
int cublasSgemmStridedBatched(void) { return launch(); }

// Kernels, streams and events

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  return launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return launch();
}

int __cudaGetKernel(void** kernel, const void* function) { return *kernel = (void*)function, 0; }
int __cudaLaunchKernel(void) { return launch(); }
int __cudaPushCallConfiguration(void) { return 0; }
int __cudaPopCallConfiguration(void) { return 0; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

GIVES(is_capturing, cudaStreamIsCapturing, cudaStream_t stream, enum cudaStreamCaptureStatus* out)
GIVES(is_capturing, cudaStreamGetCaptureInfo, cudaStream_t stream,
      enum cudaStreamCaptureStatus* out, unsigned long long* id, cudaGraph_t* graph,
      const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges, size_t* count)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode, enum cudaStreamCaptureMode* mode)
GIVES(malloc(1), cudaStreamCreateWithPriority, cudaStream_t* out, unsigned flags, int priority)
SUCCEEDS(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned flags)
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_until(busy_until_ms); }
cudaError_t cudaDeviceSynchronize(void) { return wait_until(busy_until_ms); }

struct CUevent_st {
  double done_ms;
};

GIVES(calloc(1, sizeof **out), cudaEventCreateWithFlags, cudaEvent_t* out, unsigned flags)
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_until(event->done_ms); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  calls_in_capture += is_capturing;
  ++records;
  event->done_ms = queue_end_ms();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  calls_in_capture += is_capturing;
  return event->done_ms <= now_ms() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = (float)(end->done_ms - start->done_ms);
  return cudaEventQuery(start) != cudaSuccess ? cudaErrorNotReady : cudaEventQuery(end);
}
