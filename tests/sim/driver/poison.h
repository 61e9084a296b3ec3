// Poisons what a caching allocator frees, as early as it could be handed out again.
//
// That is not at the free itself. An allocator such as torch's reuses a block only for a later
// allocation on the block's stream, and FSDP2 counts on that: it makes the stream wait just before
// it allocates. So every allocation overwrites all that has been freed on its stream, and so does a
// wait for the whole device.
#pragma once

#include <cuda.h>

#include <cstddef>

namespace commpool::sim {

// These two take the lock themselves. During a capture they do nothing.
void NoteFreed(CUdevice device, CUstream handle, CUdeviceptr address, std::size_t size);
void NoteAllocated(CUdevice device, CUstream handle, CUdeviceptr address, std::size_t size);

// Forgets the freed blocks that overlap a range which is being unmapped or handed out.
void ForgetFreed(CUdeviceptr address, std::size_t size);

// Poisons what has been freed on the card's streams that have nothing queued.
void PoisonIdleStreams(int gpu);

}  // namespace commpool::sim
