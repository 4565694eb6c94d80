// A device that implements torch's C++ interfaces, and has no kernels. Its figures say which
// device was asked about.

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>

namespace {

using namespace c10;

constexpr DeviceType kType = DeviceType::PrivateUse1;
thread_local DeviceIndex current_device = 0;
thread_local std::array<StreamId, 2> current_streams{};
StreamId streams_made = 0;
int last_synchronized = -1;

DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current_device; }

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return {kType, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current_device, index_of(device))};
  }
  void synchronizeDevice(DeviceIndex index) const override { last_synchronized = index; }

  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, {kType, index_of(device)}, current_streams[index_of(device)]);
  }
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, {kType, index_of(device)}, ++streams_made);
  }
  Stream exchangeStream(Stream stream) const override {
    StreamId outer = std::exchange(current_streams[stream.device_index()], stream.id());
    return Stream(Stream::UNSAFE, stream.device(), outer);
  }

  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Memory : DeviceAllocator {
  DataPtr allocate(size_t) override { TORCH_CHECK(false, "this device holds no tensors"); }
  void copy_data(void*, const void*, size_t) const override {}
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = 10 + index;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    return {50 + index, 100 + index};
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
Memory memory;

}  // namespace

extern "C" void add_allocator() { c10::SetAllocator(kType, &memory); }
extern "C" int synchronized_device() { return last_synchronized; }
