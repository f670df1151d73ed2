#include "bindings/tensors.h"

#include <utility>

namespace downslope {
namespace {

struct ExchangeInterface {
  std::uint32_t major, minor;
  void* unused[4];  // An older interface, and three functions that own memory.
  int (*view)(void* object, Tensor* out);
};

constexpr int kCpu = 1, kFloat = 2, kBfloat = 4;
constexpr char kInterfaceName[] = "__dlpack_c_exchange_api__";

const ExchangeInterface* interface_of(py::handle type) {
  const py::object capsule = py::getattr(type, kInterfaceName, py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* const found =
      static_cast<ExchangeInterface*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return found->major == 1 && found->view ? found : nullptr;
}

Element element_of_tensor(const Tensor& tensor) {
  if (tensor.lanes != 1) return Element::other;
  if (tensor.type_code == kBfloat && tensor.bits == 16) return Element::bfloat16;
  if (tensor.type_code == kFloat && tensor.bits == 16) return Element::float16;
  if (tensor.type_code == kFloat && tensor.bits == 32) return Element::float32;
  if (tensor.type_code == kFloat && tensor.bits == 64) return Element::float64;
  return Element::other;
}

// PyTorch negates some tensors lazily, with a flag that DLPack does not carry.
bool is_negated(py::handle object) {
  static const py::handle name = PyUnicode_InternFromString("is_neg");
  const auto answer =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
  if (!answer) PyErr_Clear();
  return answer.ptr() != Py_False;
}

// A subclass may keep its values elsewhere, as a DTensor does, and still report an address.
bool defines_the_interface(py::handle type) {
  static py::handle known;
  if (type.is(known)) return true;
  if (!type.attr("__dict__").contains(kInterfaceName)) return false;
  std::exchange(known, type.inc_ref()).dec_ref();
  return true;
}

}  // namespace

std::optional<Tensor> tensor_of(py::handle object) {
  // The lookup costs more than all the rest, so the last two types are kept, and kept alive.
  // Parameters and plain tensors take turns.
  static std::pair<py::handle, const ExchangeInterface*> last, other;
  if (const py::handle own = py::type::handle_of(object); !own.is(last.first)) {
    if (!own.is(other.first)) {
      std::exchange(other, {own.inc_ref(), interface_of(own)}).first.dec_ref();
    }
    std::swap(last, other);
  }
  const ExchangeInterface* const exchange = last.second;
  if (!exchange) return {};
  Tensor tensor;
  if (exchange->view(object.ptr(), &tensor) != 0) return PyErr_Clear(), std::nullopt;
  return tensor.ndim == 0 || tensor.strides ? std::optional(tensor) : std::nullopt;
}

bool offers_views(py::handle object) { return interface_of(py::type::handle_of(object)); }

bool is_sparse(py::handle object) {
  static const py::handle name = PyUnicode_InternFromString("is_sparse");
  return py::getattr(object, name, py::none()).ptr() == Py_True;
}

TensorLayout::TensorLayout(const Layout& array, const std::vector<int>& axes)
    : shape(array.shape().size()), strides(shape.size()) {
  std::int64_t stride = 1;
  for (std::size_t k = 0; k < shape.size(); ++k) {
    const std::size_t own = array.c_order() ? shape.size() - 1 - k : k;
    const std::size_t axis = axes.empty() ? own : axes.at(own);
    strides.at(axis) = stride;
    stride *= shape[axis] = array.shape()[own];
  }
}

std::optional<TensorValues> values_if_like(py::handle object, const TensorLayout& layout) {
  const std::optional<Tensor> tensor = tensor_of(object);
  if (!tensor || !tensor->data || tensor->device_type != kCpu) return {};
  if (!defines_the_interface(py::type::handle_of(object))) return {};
  const Element element = element_of_tensor(*tensor);
  bool same = element != Element::other && std::size_t(tensor->ndim) == layout.shape.size();
  for (int axis = 0; same && axis < tensor->ndim; ++axis) {
    same = tensor->shape[axis] == layout.shape[axis] &&
           (tensor->strides[axis] == layout.strides[axis] || layout.shape[axis] == 1);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(tensor->data) + tensor->byte_offset;
  if (!same || address % (tensor->bits / 8) != 0 || is_negated(object)) return {};
  return TensorValues{reinterpret_cast<void*>(address), element};
}

}  // namespace downslope
