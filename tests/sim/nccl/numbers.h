// NCCL's data types, and how it reduces them.
#pragma once

#include <span>
#include <vector>

#include "tests/sim/nccl/mesh.h"

namespace commpool::sim {

// These refuse a type that they do not know.
std::size_t SizeOf(int type);
double ValueAt(int type, const void* address);

// Reduces the parts of `inputs` that begin at `skip`. A ring scales each input first, and adds in
// the type itself. A `symmetric` kernel adds in float, in another order, and divides last.
void Reduce(const Signature& signature, bool symmetric, const std::vector<Mesh::Input>& inputs,
            std::size_t skip, std::span<std::byte> output);

}  // namespace commpool::sim
