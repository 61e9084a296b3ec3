// What a commpool_buffer points to.
#pragma once

namespace commpool::client {

class Group;

// A Buffer of `group`, or a View if that is null. It has no virtual functions, because a group's
// buffers are on the path of every step.
struct Handle {
  Group* group = nullptr;
};

}  // namespace commpool::client
