// Finds blocks that belong side by side.
//
// A handover is a set of blocks that end between two sections, with a set that begins there. If
// both sets have the same bytes, the second can take exactly the first one's room, and a packing
// without waste is likely to do just that. It is a guess, so a search must not rely on it alone.
#pragma once

#include "client/src/plan/packer/subproblem.h"

namespace commpool::client::packer {

// Splits the handover between each two sections into small ones of equal bytes, and one for the
// blocks that are left over.
void SplitHandovers(Subproblem& subproblem, Work& work);

}  // namespace commpool::client::packer
