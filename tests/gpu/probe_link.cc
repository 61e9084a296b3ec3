// How fast bytes cross between the card and the host, and what it takes to pin them.
#include <future>

#include "tests/gpu/probe_tools.h"
#include "tests/sim/control.h"

namespace commpool::probe {
namespace {

enum class Way { kToGpu, kToHost };

const char* Words(Way way) { return way == Way::kToGpu ? "to the GPU" : "to the host"; }

// In bytes a second, of a `copy` of kSize bytes that is queued again and again for a while.
double SpeedOf(const testing::Stream& stream, const std::function<void()>& copy) {
  constexpr int kQueued = 2;
  const testing::Context::Scope scope(UseContext());
  double seconds = 0;
  double bytes = 0;
  while (seconds < 0.01 * Repeats(60)) {
    seconds += SecondsOf([&] {
      for (int i = 0; i < kQueued; ++i) copy();
      stream.Synchronize();
    });
    bytes += kQueued * kSize;
  }
  return bytes / seconds;
}

// A chunk on the card, one on the host, and a stream between them.
class Lane {
 public:
  explicit Lane(void* host) : host_(host) {}

  void Copy(Way way) const {
    if (way == Way::kToGpu) {
      PROBE_MUST(cuMemcpyHtoDAsync, device_, host_, kSize, stream_.get());
    } else {
      PROBE_MUST(cuMemcpyDtoHAsync, host_, device_, kSize, stream_.get());
    }
  }

  double Speed(Way way) const {
    return SpeedOf(stream_, [&] { Copy(way); });
  }

 private:
  testing::Stream stream_{UseContext()};
  CUdeviceptr device_ = testing::Address(Map(Create()));
  void* host_;
};

void EachWay(const char* memory, void* host) {
  const Lane lane(host);
  for (const Way way : {Way::kToHost, Way::kToGpu}) {
    lane.Speed(way);  // An idle link saves power by slowing down, and new pages have to be made.
    Record("speeds", Cat(Words(way), ", ", memory), lane.Speed(way));
  }
}

void Alone() {
  UseContext();
  EachWay("pinned", NewPinned());
  EachWay("pageable", MapOnHost(NewMemfd()));
  if (!sim::Present()) {
    const auto allocate = FindSymbol<decltype(&cuMemHostAlloc)>(Cuda().library, "cuMemHostAlloc");
    void* host = nullptr;
    const double took = SecondsOf([&] { CheckCuda(allocate(&host, kSize, 0), "cuMemHostAlloc"); });
    Record("speeds", "cuMemHostAlloc", kSize / took);
    EachWay("cuMemHostAlloc's memory", host);
  }
  const testing::Stream stream(UseContext());
  std::byte* from = Map(Create());
  std::byte* to = Map(Create());
  Record("speeds", "within the GPU", SpeedOf(stream, [&] { stream.Copy(to, from, kSize); }));
}

// Copies in each direction that it is told, and answers with its speed.
void Copier() {
  UseContext();
  const Lane lane(NewPinned());
  Parent().Send("ready");
  for (;;) {
    const bool to_gpu = Parent().Receive().text == Words(Way::kToGpu);
    Parent().Send(Cat(lane.Speed(to_gpu ? Way::kToGpu : Way::kToHost)));
  }
}

void AtOnce() {
  const Child other("copier");
  UseContext();
  const Lane in(NewPinned());
  const Lane out(NewPinned());
  other.line().Receive();
  in.Speed(Way::kToGpu);

  auto leaving = std::async(std::launch::async, [&] { return out.Speed(Way::kToHost); });
  Record("speeds", "to the GPU, while this process copies out", in.Speed(Way::kToGpu));
  Record("speeds", "to the host, while this process copies in", leaving.get());

  other.line().Send(Words(Way::kToHost));
  Record("speeds", "to the GPU, while another process copies out", in.Speed(Way::kToGpu));
  Record("speeds", "to the host, while another process copies in",
         std::stod(other.line().Receive().text));

  other.line().Send(Words(Way::kToGpu));
  Record("speeds", "to the GPU, while another process copies in", in.Speed(Way::kToGpu));
  other.line().Receive();
}

// Pins each slab that it is sent, and answers with the seconds that took.
void SecondPinner() {
  UseContext();
  for (;;) {
    std::byte* host = MapOnHost(Parent().Receive().fd);
    Parent().Send(Cat(SecondsOf([&] { CheckCuda(Pin(host), "cuMemHostRegister"); })));
  }
}

void Pins() {
  const Child other("second-pinner");
  UseContext();
  std::vector<Fd> slabs(Repeats(16));
  std::vector<std::byte*> mappings;
  mappings.reserve(slabs.size());
  for (Fd& slab : slabs) mappings.push_back(MapOnHost(slab = NewMemfd()));
  const auto bytes = static_cast<double>(slabs.size() * kSize);
  const auto second_pin = [&](const Fd& slab) {
    other.line().Send("pin", slab);
    return std::stod(other.line().Receive().text);
  };

  second_pin(NewMemfd());  // After which it has its context.
  const std::int64_t before = SettledBytes();
  Record("speeds", "a first pin", bytes / SecondsOf([&] {
                                    for (std::byte* host : mappings) {
                                      CheckCuda(Pin(host), "cuMemHostRegister");
                                    }
                                  }));
  Record("sizes", "the card's memory for each GiB that is pinned",
         (UsedBytes() - before) * 4 / std::ssize(slabs));
  double seconds = 0;
  for (const Fd& slab : slabs) seconds += second_pin(slab);
  Record("speeds", "another process's pin of the same pages", bytes / seconds);
  Record("speeds", "an unpin", bytes / SecondsOf([&] {
                                 for (std::byte* host : mappings) {
                                   PROBE_MUST(cuMemHostUnregister, host);
                                 }
                               }));
}

// Copies to the host for as long as it lives.
void EndlessCopier() {
  UseContext();
  const Lane lane(NewPinned());
  Parent().Send("copying");
  for (;;) lane.Speed(Way::kToHost);
}

}  // namespace

Roles LinkRoles() {
  return {{"link", Alone, Kind::kTiming},
          {"link-at-once", AtOnce, Kind::kTiming},
          {"pins", Pins, Kind::kTiming},
          {"copier", Copier, Kind::kHelper},
          {"endless-copier", EndlessCopier, Kind::kHelper},
          {"second-pinner", SecondPinner, Kind::kHelper}};
}

}  // namespace commpool::probe
