#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <variant>

#include "distributed/calls.h"
#include "distributed/group.h"
#include "runtime/torch_versions.h"

namespace npu::distributed {

using Gloo = c10::intrusive_ptr<c10d::Backend>;
using Handle = c10::intrusive_ptr<c10d::Work>;
using TensorLists = std::vector<Tensors>;

// What Ascend's users pass as pg_options. All but the group's id tune hardware, and are only kept.
struct HcclOptions final : c10d::Backend::Options {
  HcclOptions() : Options("hccl") {}

#if !NPU_TORCH_OPTIONS_HAVE_RANKS
  std::vector<uint64_t> global_ranks_in_group;
#endif
  std::string group_id;
  std::map<std::string, std::variant<uint64_t, int64_t, std::string>> hccl_config;
  bool is_high_priority_stream = false;
  Timeout op_timeout = std::chrono::seconds(10);
};

// Before connecting: a rank that raises afterwards would break the connection that another is still making.
void check_config(const HcclOptions& options);

// The backend "hccl". It overrides the older of each pair of names, which every supported torch has.
class Backend final : public c10d::Backend {
 public:
  // Gloo's headers are not installed with torch, so the caller makes the group that carries the bytes.
  Backend(const Gloo& gloo, std::string node, c10::intrusive_ptr<HcclOptions> options);

  // Aborts the calls that have not finished. Later ones travel over the new connections.
  void reconnect(const Gloo& gloo);

  // What operators that are fused with a collective take as `hcom`.
  std::string communicator_name() const;
  void name_communicator(const std::string& name);

  c10::intrusive_ptr<HcclOptions> options() const { return options_; }

  const std::string getBackendName() const override { return options_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() NPU_OVERRIDE_SINCE_2_9 { return options_; }
  void setTimeout(Timeout timeout) NPU_OVERRIDE_SINCE_2_9 { options_->timeout = timeout; }
  uint64_t getSequenceNumberForGroup() override { return collectives_launched_; }
  void setSequenceNumberForGroup() override {}
  void waitForPendingWorks() override { group_->drain(); }
  void shutdown() override { group_->shut_down(); }
  void abort() override { group_->abort(); }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  Handle allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  Handle allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  Handle _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override;
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override;
  Handle gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#if NPU_TORCH_HAS_GATHER_SINGLE
  Handle gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& options) override;
#endif
  Handle scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override;
  Handle reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override;
  Handle _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override;
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override;
  Handle alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                       std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& options) override;
  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Handle send(Tensors& tensors, int peer, int tag) override;
  Handle recv(Tensors& tensors, int peer, int tag) override;
  Handle recvAnysource(Tensors& tensors, int tag) override;
  Handle barrier(const c10d::BarrierOptions& options) override;
  void startCoalescing() override;
  Handle endCoalescing() override;

 private:
  calls::Seat seat() const { return {rank_, size_}; }

  template <class CallOptions>
  Handle launch(c10d::OpType type, const Call& call, Tensors results, const CallOptions& options,
                c10::DeviceIndex device = -1);
  Handle handle(c10d::OpType type, const Launched& call, Tensors results);

  const c10::intrusive_ptr<HcclOptions> options_;
  const std::string node_;
  std::string chosen_name_;
  std::unique_ptr<Group> group_;
  std::atomic<uint64_t> collectives_launched_{0};
  std::optional<std::vector<Launched>> coalesced_;  // the last call on each stream
};

}  // namespace npu::distributed
