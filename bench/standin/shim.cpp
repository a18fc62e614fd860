// Tells a CPU build of torch that it has one CUDA device, whose memory is the host's.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
using namespace c10;
static const Device GPU(kCUDA, 0);
extern "C" { int64_t live_bytes = 0, peak_bytes = 0; }
struct Held {  // Keeps a storage alive under another device's name, and counts the device's memory.
  Storage storage; int64_t bytes;
  static DataPtr on(Device device, Storage storage) {
    auto* held = new Held{storage, device.is_cuda() ? (int64_t)storage.nbytes() : 0};
    peak_bytes = std::max(peak_bytes, __sync_add_and_fetch(&live_bytes, held->bytes));
    auto free = [](void* p) { __sync_sub_and_fetch(&live_bytes, ((Held*)p)->bytes); delete (Held*)p; };
    return {storage.mutable_data(), held, free, device};
  }
};
static struct : Allocator {
  DataPtr allocate(size_t n) override { return Held::on(GPU, Storage({}, n, GetCPUAllocator(), true)); }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} memory;
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const noexcept override { return s; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  bool isPinnedPtr(const void*) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}
static at::Tensor relabel(const at::Tensor& x) {  // The same bytes, on the other device.
  bool up = x.is_cpu();
  Storage storage({}, x.storage().nbytes(), Held::on(up ? GPU : Device(kCPU), x.storage()),
                  up ? (Allocator*)&memory : GetCPUAllocator(), true);
  auto y = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(up ? DispatchKey::CUDA : DispatchKey::CPU), x.dtype());
  y.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  return y;
}
static void reallocate(const at::Tensor& x, int64_t n) {  // As FSDP2 frees and restores a storage.
  x.storage().set_data_ptr_noswap(memory.allocate(n));
  x.storage().set_nbytes(n);
}
TORCH_LIBRARY(standin, m) { m.def("relabel", relabel).def("reallocate", reallocate); }
