#include "tests/threads/daemon_thread.h"

#include <future>
#include <thread>

#include "daemon/base/runtime_dir.h"
#include "daemon/session/session_server.h"
#include "tests/contract/backend.h"
#include "tests/sim/control.h"

namespace commpool::testing {

class DaemonThread::GatedDevice final : public daemon::Device {
 public:
  GatedDevice(std::unique_ptr<daemon::Device> real, Gate& gate)
      : daemon::Device(real->info()), real_(std::move(real)), gate_(gate) {}

  Fd CreateSlab(Bytes size) const override {
    // Relaxed when open, so that the gate itself orders no threads and hides no race.
    if (gate_.shut.load(std::memory_order_relaxed)) {
      ++gate_.waiting;
      gate_.shut.wait(true);
      --gate_.waiting;
    }
    return real_->CreateSlab(size);
  }
  std::uint64_t InodeOf(int slab) const override { return real_->InodeOf(slab); }
  Fd Recognize(Fd fd, Bytes size, std::uint64_t inode) const override {
    return real_->Recognize(std::move(fd), size, inode);
  }
  Fd ForReading(int slab) const override { return real_->ForReading(slab); }
  std::filesystem::path Node() const override { return real_->Node(); }

 private:
  std::unique_ptr<daemon::Device> real_;
  Gate& gate_;
};

class DaemonThread::Running {
 public:
  Running(const std::filesystem::path& dir, daemon::Duration lease_ttl, Gate& gate)
      : Running(dir, lease_ttl, FindDevices(gate)) {}
  Running(const Running&) = delete;
  ~Running() {
    loop_.Post([this] { loop_.Stop(); });
  }

  void OnLoop(const std::function<void(daemon::Engine&)>& task) {
    std::packaged_task<void()> call([&] { task(engine_); });
    std::future<void> done = call.get_future();
    loop_.Post([call = std::make_shared<decltype(call)>(std::move(call))] { (*call)(); });
    done.get();
  }

 private:
  Running(const std::filesystem::path& dir, daemon::Duration lease_ttl, daemon::Devices devices)
      : options_(OptionsFor(devices, lease_ttl)),
        dir_(dir),
        engine_(loop_, options_, std::move(devices), dir_.record(), daemon::FdStore()) {}

  static daemon::Devices FindDevices(Gate& gate) {
    daemon::Devices devices;
    if (OnSim()) devices = daemon::GpuDevices(sim::Directory() / "dev");
    devices.push_back(daemon::HostDevice());
    for (auto& device : devices) device = std::make_unique<GatedDevice>(std::move(device), gate);
    return devices;
  }

  static daemon::LedgerOptions OptionsFor(const daemon::Devices& devices,
                                          daemon::Duration lease_ttl) {
    daemon::LedgerOptions options{.lease_ttl = lease_ttl,
                                  .warm_for = std::chrono::milliseconds(50)};
    for (const auto& device : devices) {
      const daemon::DeviceInfo& info = device->info();
      options.pools.push_back({info.name, kLimit, info.granularity, info.is_gpu});
    }
    return options;
  }

  const daemon::LedgerOptions options_;
  const daemon::RuntimeDir dir_;
  daemon::EventLoop loop_;
  daemon::Engine engine_;
  daemon::SessionRegistry registry_{loop_, engine_};
  const daemon::SessionServer sessions_{loop_, engine_, registry_, dir_.ListenForClients()};
  const std::jthread thread_{[this] { loop_.Run(); }};
};

DaemonThread::DaemonThread(daemon::Duration lease_ttl) : lease_ttl_(lease_ttl) { Restart(); }

DaemonThread::~DaemonThread() { BlockDevices(false); }

void DaemonThread::Restart() {
  const std::unique_lock lock(mutex_);
  running_.reset();
  running_ = std::make_unique<Running>(dir_.path(), lease_ttl_, gate_);
}

void DaemonThread::OnLoop(const std::function<void(daemon::Engine&)>& task) {
  const std::shared_lock lock(mutex_);
  running_->OnLoop(task);
}

void DaemonThread::BlockDevices(bool blocked) {
  gate_.shut = blocked;
  gate_.shut.notify_all();
}

}  // namespace commpool::testing
