#include "client/src/region/parking.h"

#include "client/src/memory/pin.h"

namespace commpool::client {
namespace {

struct Pinned {
  Pinned(std::shared_ptr<const CudaDevice> gpu, int fd, Bytes size)
      : mapping(size, {.fd = fd}), pin(std::move(gpu), mapping, size, Access::kWrite) {}

  Mapping mapping;
  Pin pin;
};

}  // namespace

ParkingSpot::ParkingSpot(const std::shared_ptr<KeptSlabs>& kept,
                         const std::shared_ptr<const CudaDevice>& gpu, Grant grant)
    : hold_(std::move(grant.hold)), loan_(kept, grant) {
  const auto pin = [&] {
    if (!grant.fd) throw NoFdToSpare();
    return std::make_shared<Pinned>(gpu, grant.fd->get(), grant.size);
  };
  data_ = loan_.Take<Pinned>(pin)->mapping.data();
}

}  // namespace commpool::client
