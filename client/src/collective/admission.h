// Room for all the ranks of a group, or for none.
#pragma once

#include "client/src/collective/agreement.h"
#include "client/src/session/hold.h"

namespace commpool::client {

// How one rank asks its daemon for room.
using AskForRoom = std::function<Hold(Gang, Seconds timeout)>;

// Collective. Returns this rank's room once every rank has its own. If `holds_memory` is true of
// any rank, none waits.
//
// Two groups cannot deadlock on one daemon, which admits the ranks that share it together. Daemons
// do not talk, so between them it is the order of their ids that prevents it: the ranks wait at one
// daemon at a time, and meanwhile hold room only at lower ones. The higher ones are tried without a
// wait, so a group that finds room everywhere meets three times, however many nodes it spans.
Hold AdmitTogether(
    Agreement& agreement, Operation operation, const AskForRoom& ask, Seconds timeout,
    const std::function<bool()>& holds_memory = [] { return false; });

}  // namespace commpool::client
