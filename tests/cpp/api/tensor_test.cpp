// Tensors, ops and memory, without compile().
#include <sstream>

#include "support.h"

// DLPack 1.x, as its specification has it.
struct DLManagedTensorVersioned {
  uint32_t major_number, minor_number;
  void* context;
  void (*deleter)(DLManagedTensorVersioned*);
  uint64_t flags;
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

namespace weft::test {
namespace {

TEST(Tensor, OpsBroadcastAndPromote) {
  const Tensor x = arange(6).reshape({2, 3});
  EXPECT_EQ((x * 2).dtype(), DType::I64);
  EXPECT_EQ((x / 2).dtype(), DType::F32);
  EXPECT_EQ((x.to(DType::F16) * 0.5).dtype(), DType::F16);
  EXPECT_EQ(values(10 - x * tensor({1, 0, -1})), (Values{10, 10, 12, 7, 10, 15}));
  EXPECT_EQ(values(where(x >= 2, maximum(x, 3), minimum(-x, 0))), (Values{0, -1, 3, 3, 4, 5}));
  EXPECT_EQ(values(cat({x<1, x <= 1, x> 4}, 1)), (Values{1, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}));
  EXPECT_EQ(values(stack({eq(x[0], 1), ne(x[0], 1)})), (Values{0, 1, 0, 1, 0, 1}));
  EXPECT_EQ(values(sum(x, {0})), (Values{3, 5, 7}));
  EXPECT_EQ(amax(x, {1}, true).sizes(), (Dims{2, 1}));
  EXPECT_EQ(values(argmax(-abs(x - 1), 1)), (Values{1, 0}));
  EXPECT_EQ(values(index_select(x, 1, tensor<int64_t>({2, 0}))), (Values{2, 0, 5, 3}));
  EXPECT_EQ(values(full({2}, 7) + ones({2}) + zeros({})), (Values{8, 8}));
  EXPECT_EQ(values(call_all("max.dim", {x, 1, false})[1]), (Values{2, 2}));
  EXPECT_EQ(values(call("constant_pad_nd", {x[0], {1, 0}, 9})), (Values{9, 0, 1, 2}));

  const Tensor y = tensor({0.5, 2.0});
  EXPECT_TRUE(agree(log(exp(y)), sqrt(y * y)));
  EXPECT_TRUE(agree(silu(y), relu(y) * sigmoid(y)));
  EXPECT_TRUE(agree(exp(log_softmax(y, 0)), softmax(y, 0)));
  EXPECT_NEAR(gelu(y)[1].item(), 1 + std::erf(std::sqrt(2.0)), 1e-12);
}

TEST(Tensor, MatmulTakesVectorsAndBatches) {
  const Tensor a = randn({2, 1, 3, 4}, kDoubles);
  const Tensor b = randn({5, 4, 2}, kDoubles);
  const Tensor both = matmul(a, b);
  EXPECT_TRUE(agree(both, sum(a.unsqueeze(-1) * b.unsqueeze(1), {-2})));
  EXPECT_TRUE(agree(matmul(a, b[3]), both.slice(1, 3, 4)));
  EXPECT_TRUE(agree(matmul(a[1][0][2], b), both[1].select(1, 2)));
  EXPECT_TRUE(agree(matmul(a[1][0][2], b[3].select(1, 0)), both[1][3][2][0]));
}

TEST(Tensor, AReshapeThatStridesCannotDescribeIsStillAView) {
  const Tensor x = arange(6, kDoubles).reshape({2, 3});
  const Tensor flat = x.transpose(0, 1).flatten();
  EXPECT_FALSE(flat.has_strides());
  EXPECT_RAISES(flat.data(), "data", "clone()");
  flat.slice(0, 0, 2).fill_(-1);
  x[0][1] *= 10;
  EXPECT_EQ(values(x), (Values{-1, 10, 2, -1, 4, 5}));
  EXPECT_EQ(values(flat), (Values{-1, -1, 10, 4, 2, 5}));
  EXPECT_EQ(flat.reshape({3, 2}).strides(), (Dims{1, 3}));
}

TEST(Tensor, ReadsAsBools) {
  EXPECT_EQ(tensor({0.0F, 0.5F, -2.0F}, {3}).to_vector<bool>(), (std::vector{false, true, true}));
}

TEST(Tensor, EmptyTensorsWork) {
  const Tensor none = ones({2, 3}).slice(1, 2, 2);
  none += 1;
  EXPECT_EQ(none.transpose(0, 1).sizes(), (Dims{0, 2}));
  EXPECT_EQ(values(sum(none, {1})), (Values{0, 0}));
  EXPECT_EQ(values(tensor(Values{}, {0, 2})), Values{});
}

TEST(Tensor, ErrorsNameTheOpAndTheShapes) {
  EXPECT_RAISES(call("autodiff.draws", {ones({2}), -1}), "autodiff.draws", "no such op");
  const Tensor x = ones({2, 3});
  EXPECT_RAISES(x + ones({4}), "add", "[2, 3]", "[4]");
  EXPECT_RAISES(matmul(x, x), "matmul", "[2, 3]");
  EXPECT_RAISES(x.reshape({4}), "reshape", "[2, 3]", "[4]");
  EXPECT_RAISES(x.select(2, 0), "select", "[2, 3]");
  EXPECT_RAISES(x.size(2), "size", "[2, 3]");
  EXPECT_RAISES(x.clone({0, 0}), "clone", "[2, 3]");
  EXPECT_RAISES(x.item(), "item", "[2, 3]");
  EXPECT_RAISES(x[0] += x, "add_", "[2, 3]", "[3]");
  EXPECT_RAISES(arange(3) *= 0.5, "mul_", "float32", "int64");
  EXPECT_RAISES(x[0].expand({2, 3})[0].fill_(0), "fill_", "repeats");
  EXPECT_RAISES(x.data<double>(), "float32", "float64");
  EXPECT_RAISES(relu(Tensor()), "relu", "None");
  EXPECT_RAISES(Tensor().sizes(), "undefined");
  EXPECT_RAISES(call("no_such_op", {x}), "no_such_op");
  EXPECT_RAISES(call("max.dim", {x, 0, false}), "call_all");
  EXPECT_RAISES(tensor({1, 2, 3}, {2, 2}), "[2, 2]");
  EXPECT_RAISES(zeros({-1}), "zeros", "[-1]");
  EXPECT_RAISES(full({2}, 300, {DType::U8}), "full", "300", "uint8");
  EXPECT_RAISES(x.fill_(1e300), "fill_", "float32");
  EXPECT_RAISES(x.flatten(2), "flatten", "[2, 3]");
  EXPECT_RAISES(set_thread_count(0), "set_thread_count");
  try {
    index_select(x, 0, tensor<int64_t>({2}));
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::Index);
  }
}

// The public DType is declared apart from the engine's.
TEST(Tensor, PrintsEachDtypeByItsName) {
  using enum DType;
  std::ostringstream printed;
  for (const DType dtype : {Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64}) printed << ones({1}, {dtype}) << ' ';
  printed << wrap(static_cast<void*>(nullptr), C64, {0}) << wrap(static_cast<void*>(nullptr), C128, {0});
  EXPECT_EQ(printed.str(),
            "bool[1] {1} uint8[1] {1} int8[1] {1} int16[1] {1} int32[1] {1} int64[1] {1} float16[1] {1} "
            "bfloat16[1] {1} float32[1] {1} float64[1] {1} complex64[0]complex128[0]");
}

TEST(Tensor, NewNumbersAndOffsetsBuildNoPlans) {
  const Tensor x = ones({8, 4});
  x[0] *= 0.5;
  reset_stats();
  for (int row = 1; row < 8; ++row) x[row] *= 0.5 + row;
  EXPECT_EQ(counted("plans_built"), 0);
  EXPECT_EQ(x[7][3].item(), 7.5);
}

TEST(Tensor, SeedsRepeatWhateverElseRuns) {
  manual_seed(7);
  const Tensor first = rand({5});
  const Tensor second = rand({5});
  manual_seed(7);
  EXPECT_EQ(values(rand({5})), values(first + 0));
  EXPECT_EQ(values(rand({5})), values(second));
  EXPECT_NE(values(first), values(second));
  EXPECT_EQ(sum(randperm(10)).item(), 45);
  EXPECT_EQ(amax(randint(3, 5, {100})).item(), 4);
}

TEST(Tensor, APermutationMustFitItsDtype) {
  EXPECT_EQ(sum(randperm(256, {DType::U8})).item(), 255 * 128);
  EXPECT_RAISES(randperm(257, {DType::U8}), "randperm", "257", "uint8");
  EXPECT_RAISES(randperm(2050, {DType::F16}), "randperm", "2050", "float16");
}

TEST(Tensor, MovesToEveryDeviceAndBack) {
  const Tensor x = randn({3, 4}).transpose(0, 1);
  for (const Device& device : Device::offered()) {
    const Tensor there = x.to(device);
    there[1] += 1;
    EXPECT_EQ(there.device(), device);
    EXPECT_EQ(there.strides(), x.strides());
    EXPECT_TRUE(agree((there * 2).to(Device())[0], x[0] * 2));
    device.synchronize();
  }
}

TEST(Tensor, TiedViewsStayTiedOnEveryDevice) {
  const Tensor x = randn({4, 3});
  for (const Device& device : Device::offered()) {
    const Tensor own = x.clone();
    const Tensor rows = own.slice(0, 1, 4);
    const std::vector<Tensor> there =
        to(std::vector{rows, rows.transpose(0, 1), rows.transpose(0, 1).flatten(), own[3].flip({0}), own[0]}, device);
    there[0] += 1;
    const Tensor expected = x.slice(0, 1, 4) + 1;
    for (const Tensor& tensor : there) EXPECT_EQ(tensor.device(), device);
    EXPECT_TRUE(agree(there[1].to(Device()), expected.transpose(0, 1)));
    EXPECT_TRUE(agree(there[2].to(Device()), expected.transpose(0, 1).flatten()));
    EXPECT_TRUE(agree(there[3].to(Device()), expected[2].flip({0})));
    EXPECT_TRUE(agree(there[4].to(Device()), x[0]));
  }
}

TEST(Memory, WrapSharesTheCallersAndHoldsItsOwner) {
  auto owner = std::make_shared<std::vector<float>>(std::vector<float>{0, 1, 2, 3, 4, 5});
  const std::weak_ptr<void> alive = owner;
  float* const data = owner->data();
  Tensor row = wrap(data + 5, {2, 3}, {-1, -2}, std::move(owner))[1];
  row += 10;
  EXPECT_EQ(Values(data, data + 6), (Values{10, 1, 12, 3, 14, 5}));
  EXPECT_EQ(row.data<float>(), data + 4);
  EXPECT_RAISES(wrap(static_cast<const float*>(data), {6}).fill_(0), "constant");
  EXPECT_RAISES(wrap(data, {2, 2}, {1, 1}).fill_(0), "repeats");
  EXPECT_RAISES(wrap(data, {2, 2}, {1}), "wrap", "[2, 2]", "[1]");
  EXPECT_RAISES(wrap(data, {3}, {INT64_MAX}), "wrap", "span");
  EXPECT_RAISES(wrap(static_cast<float*>(nullptr), {1}), "wrap", "null");
  EXPECT_RAISES(wrap(reinterpret_cast<char*>(data) + 1, DType::F32, {1}), "wrap", "multiple of 4");
  row = Tensor();
  EXPECT_TRUE(alive.expired());
}

TEST(Memory, DlpackGoesBothWaysWithoutACopy) {
  const Tensor x = arange(6, {DType::F32}).reshape({2, 3}).transpose(0, 1);
  DLManagedTensorVersioned* const out = to_dlpack(x);
  EXPECT_EQ(std::tuple(out->major_number, out->data, out->device_type, out->code, out->bits, out->lanes, out->flags),
            std::tuple(1U, x.data(), 1, 2, 32, 1, 0U));
  EXPECT_EQ(Dims(out->shape, out->shape + out->ndim), x.sizes());
  EXPECT_EQ(Dims(out->strides, out->strides + out->ndim), x.strides());
  from_dlpack(out)[2].fill_(9);
  EXPECT_EQ(values(x), (Values{0, 3, 1, 4, 9, 9}));

  std::vector<int32_t> theirs{7, 8, 9};
  int64_t length = 2;
  int deleted = 0;
  const auto count = [](DLManagedTensorVersioned* self) { ++*static_cast<int*>(self->context); };
  DLManagedTensorVersioned in{1, 0, &deleted, count, 1, theirs.data(), 1, 0, 1, 0, 32, 1, &length, nullptr, 4};
  EXPECT_EQ(values(from_dlpack(&in)), (Values{8, 9}));
  EXPECT_RAISES(from_dlpack(&in).fill_(0), "constant");
  in.lanes = 4;
  EXPECT_RAISES(from_dlpack(&in), "4 lanes");
  in.device_type = 2;
  EXPECT_RAISES(from_dlpack(&in), "device type 2");
  in.major_number = 2;
  EXPECT_RAISES(from_dlpack(&in), "version 2");
  EXPECT_EQ(deleted, 5);
}

}  // namespace
}  // namespace weft::test
