#include "watch.h"

#include <algorithm>

#include "core/error.h"

namespace weft::python {
namespace {

// For prefetching, since a model's weights have been through the caches since the last call.
constexpr size_t kAhead = 16;

// Changes with each write to a dict, in the Pythons that count those. Otherwise it is 0.
uint64_t version_of([[maybe_unused]] PyObject* container) {
#if PY_VERSION_HEX < 0x030C0000
  if (PyDict_Check(container)) return reinterpret_cast<PyDictObject*>(container)->ma_version_tag;
#endif
  return 0;
}

}  // namespace

void Watch::add(nb::handle container, nb::handle keys) {
  PyObject* const object = container.ptr();
  Py_ssize_t size = 1;
  if (PyDict_Check(object)) {
    size = PyDict_GET_SIZE(object);
    Item item{};
    // A new key goes to the end, so the last one shows that one has taken another's place.
    for (Py_ssize_t next = 0, left = size; PyDict_Next(object, &next, &item.key, &item.value) != 0;
         item.position = next) {
      const bool is_watched = keys.is_none() || nb::borrow<nb::set>(keys).contains(nb::handle(item.key));
      if (--left == 0 || is_watched) items_.push_back({item.position, item.key, is_watched ? item.value : nullptr});
    }
  } else if (PyList_Check(object)) {
    size = PyList_GET_SIZE(object);
    for (Py_ssize_t i = 0; i < size; ++i) items_.push_back({i, nullptr, PyList_GET_ITEM(object, i)});
  } else {
    check(PyCell_Check(object), "got a ", nb::inst_name(container).c_str(), ", expected a dict, a list or a cell");
    items_.push_back({0, nullptr, PyCell_GET(object)});
  }
  containers_.push_back({object, size, items_.size(), version_of(object)});
}

bool Watch::is_unchanged(const Container& container, std::span<const Item> items) {
  PyObject* const object = container.object;
  if (container.version != 0 && container.version == version_of(object)) return true;
  if (PyList_Check(object)) {
    return PyList_GET_SIZE(object) == container.size && std::ranges::all_of(items, [&](const Item& item) {
             return PyList_GET_ITEM(object, item.position) == item.value;
           });
  }
  if (!PyDict_Check(object)) return PyCell_GET(object) == items[0].value;
  if (PyDict_GET_SIZE(object) != container.size) return false;
  Item now{};
  for (const Item& item : items) {
    now.position = item.position;
    if (PyDict_Next(object, &now.position, &now.key, &now.value) == 0 || now.key != item.key ||
        (item.value != nullptr && now.value != item.value)) {
      return false;
    }
  }
  return items.empty() || PyDict_Next(object, &now.position, &now.key, &now.value) == 0;
}

int64_t Watch::first_change() const {
  size_t first = 0;
  for (size_t i = 0; i < containers_.size(); first = containers_[i++].end) {
    __builtin_prefetch(containers_[std::min(i + kAhead, containers_.size() - 1)].object);
    if (!is_unchanged(containers_[i], std::span(items_).subspan(first, containers_[i].end - first)))
      return static_cast<int64_t>(i);
  }
  return -1;
}

Watch::Fields Watch::fields_of(PyObject* object) {
  if (PyFunction_Check(object))
    return {PyFunction_GET_CODE(object), PyFunction_GET_DEFAULTS(object), PyFunction_GET_KW_DEFAULTS(object)};
  const nb::object attributes = nb::steal(PyObject_GenericGetDict(object, nullptr));
  if (!attributes) PyErr_Clear();
  return {reinterpret_cast<PyObject*>(Py_TYPE(object)), attributes.ptr(), nullptr};
}

nb::list Watch::add_object(nb::handle object) {
  nb::list fields;
  for (PyObject* field : objects_.emplace_back(object.ptr(), fields_of(object.ptr())).second) {
    if (field != nullptr) fields.append(nb::handle(field));
  }
  return fields;
}

bool Watch::has_an_object_changed() const {
  for (size_t i = 0; i < objects_.size(); ++i) {
    __builtin_prefetch(objects_[std::min(i + kAhead, objects_.size() - 1)].first);
    if (fields_of(objects_[i].first) != objects_[i].second) return true;
  }
  return false;
}

}  // namespace weft::python
