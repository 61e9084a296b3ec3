// The commands that say what a tenant may do: quota and share.
#include <iostream>

#include "daemon/base/text.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/exit_status.h"
#include "daemon/ctl/json.h"
#include "daemon/ctl/report.h"
#include "daemon/ctl/selection.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

template <typename Request>
Request PairFrom(const Options& options) {
  Request request;
  request.set_tenant(options.tenant);
  request.set_other_tenant(options.other_tenant);
  return request;
}

std::vector<std::string> DefaultQuotaPools(const Control& control) {
  const bool has_gpu = control.List(v1::ListPoolsRequest()).pools_size() > 1;
  return {has_gpu ? "gpu" : "host"};
}

}  // namespace

int SetQuota(const Options& options) {
  const Control control(options.dir);
  const PoolSelection selection(control,
                                options.pools.empty() ? DefaultQuotaPools(control) : options.pools);
  v1::ListQuotasResponse quotas;
  for (const v1::Pool& pool : selection.pools().pools()) {
    v1::SetQuotaRequest request;
    request.set_pool(pool.name());
    request.set_tenant(options.tenant);
    request.set_limit_bytes(ParseLimit(options.limit, pool.limit_bytes()));
    quotas.mutable_quotas()->Add(control.Call(request));
  }
  std::cout << (options.json ? Json(quotas) : Table(quotas));
  return kDone;
}

int ClearQuota(const Options& options) {
  const Control control(options.dir);
  const auto quotas = Select<v1::ListQuotasRequest>(control, options);
  int status = kDone;
  v1::ListQuotasResponse cleared;
  std::string text;
  for (const v1::Quota& quota : quotas.quotas()) {
    v1::DeleteQuotaRequest request;
    request.set_pool(quota.pool());
    request.set_tenant(quota.tenant());
    try {
      control.Call(request);
      *cleared.add_quotas() = quota;
      text += Cat("cleared the quota of ", FormatBytes(quota.limit_bytes()), " for ",
                  Printable(quota.tenant()), " in ", ShortName(quota.pool()), "\n");
    } catch (const Refusal& refusal) {
      if (refusal.code() == Code::kNotFound) continue;  // Someone else was quicker.
      Complain(refusal.what());
      status = kRefused;
    }
  }
  if (text.empty() && status == kDone) text = Cat("no quota for ", Printable(options.tenant), "\n");
  std::cout << (options.json ? Json(cleared) : text);
  return status;
}

int AddShare(const Options& options) {
  v1::ListSharesResponse added;
  added.mutable_shares()->Add(Control(options.dir).Call(PairFrom<v1::CreateShareRequest>(options)));
  std::cout << (options.json ? Json(added) : Table(added));
  return kDone;
}

int RemoveShare(const Options& options) {
  Control(options.dir).Call(PairFrom<v1::DeleteShareRequest>(options));
  const auto [first, second] = std::minmax(options.tenant, options.other_tenant);
  v1::ListSharesResponse removed;
  v1::Share& share = *removed.add_shares();
  share.set_tenant(first);
  share.set_other_tenant(second);
  std::cout << (options.json
                    ? Json(removed)
                    : Printable(Cat(first, " and ", second, " no longer share names")) + "\n");
  return kDone;
}

}  // namespace commpool::daemon::ctl
