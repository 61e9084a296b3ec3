// A search that fills memory from the bottom up.
#pragma once

#include <memory>

#include "client/src/plan/packer/search.h"

namespace commpool::client::packer {

// An attempt raises a level from offset 0. Wherever it clears the top of a block, a stretch of time
// opens, and is given to the chain of waiting blocks that covers it best. An attempt takes close to
// linear time, however many blocks are live at once. `subproblem` must outlive the search.
std::unique_ptr<Search> MakeSweepSearch(const Subproblem& subproblem);

}  // namespace commpool::client::packer
