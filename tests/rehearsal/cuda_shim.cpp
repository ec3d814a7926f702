// Autograd and device guards ask torch's C++ core about the CUDA device of every tensor, fake ones
// too, and a CPU build has no answer. This library answers for one idle device with one stream.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device kOnlyDevice(c10::DeviceType::CUDA, 0);
const c10::Stream kOnlyStream(c10::Stream::DEFAULT, kOnlyDevice);

class IdleDevice final : public c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
 public:
  c10::Device getDevice() const override { return kOnlyDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kOnlyDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return kOnlyStream; }
  c10::Stream getDefaultStream(c10::Device) const override { return kOnlyStream; }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return kOnlyStream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, IdleDevice);

}  // namespace

namespace at {

// torch looks its hooks up under this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
