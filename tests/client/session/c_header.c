/* commpool.h as a C compiler sees it. */
#include "commpool/commpool.h"

commpool_status OpenFromC(commpool_session* session, size_t struct_size, int registration) {
  commpool_group_options options = {0};
  options.struct_size = struct_size;
  options.name = "from C";
  options.registration = (commpool_registration)registration;
  commpool_group* group = NULL;
  const commpool_status status = commpool_group_open(session, &options, &group);
  commpool_group_destroy(group);
  return status;
}
