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

// The stable ABI reaches cells and functions only through their attributes. These borrow, as its other getters do.
PyObject* attribute_of(PyObject* object, PyObject* name) {
  PyObject* const value = PyObject_GetAttr(object, name);
  if (value == nullptr) PyErr_Clear();  // an empty cell
  Py_XDECREF(value);
  return value;
}

bool is_of_type(PyObject* object, PyObject* type) { return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type; }

PyObject* builtin_type(const char* name) {
  return nb::object(nb::module_::import_("types").attr(name)).release().ptr();
}

// Made by the first Watch, and never released. As a static it could deadlock: an import may let go of the GIL.
struct Interned {
  PyObject* cell_type = builtin_type("CellType");
  PyObject* function_type = builtin_type("FunctionType");
  PyObject* contents = PyUnicode_InternFromString("cell_contents");
  PyObject* code = PyUnicode_InternFromString("__code__");
  PyObject* defaults = PyUnicode_InternFromString("__defaults__");
  PyObject* keyword_defaults = PyUnicode_InternFromString("__kwdefaults__");
};
const Interned* interned = nullptr;

}  // namespace

Watch::Watch() {
  if (interned == nullptr) interned = new Interned;
}

void Watch::add(nb::handle container, nb::handle keys) {
  PyObject* const object = container.ptr();
  Py_ssize_t size = 1;
  if (PyDict_Check(object)) {
    size = PyDict_Size(object);
    Item item{};
    // A new key goes to the end, so the last one shows that one has taken another's place.
    for (Py_ssize_t next = 0, left = size; PyDict_Next(object, &next, &item.key, &item.value) != 0;
         item.position = next) {
      const bool is_watched = keys.is_none() || nb::borrow<nb::set>(keys).contains(nb::handle(item.key));
      if (--left == 0 || is_watched) items_.push_back({item.position, item.key, is_watched ? item.value : nullptr});
    }
  } else if (PyList_Check(object)) {
    size = PyList_Size(object);
    for (Py_ssize_t i = 0; i < size; ++i) items_.push_back({i, nullptr, PyList_GetItem(object, i)});
  } else {
    check(is_of_type(object, interned->cell_type), "got a ", nb::inst_name(container).c_str(),
          ", expected a dict, a list or a cell");
    items_.push_back({0, nullptr, attribute_of(object, interned->contents)});
  }
  containers_.push_back({object, size, items_.size(), version_of(object)});
}

bool Watch::is_unchanged(const Container& container, std::span<const Item> items) {
  PyObject* const object = container.object;
  if (container.version != 0 && container.version == version_of(object)) return true;
  if (PyList_Check(object)) {
    return PyList_Size(object) == container.size && std::ranges::all_of(items, [&](const Item& item) {
             return PyList_GetItem(object, item.position) == item.value;
           });
  }
  if (!PyDict_Check(object)) return attribute_of(object, interned->contents) == items[0].value;
  if (PyDict_Size(object) != container.size) return false;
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
  if (is_of_type(object, interned->function_type))
    return {attribute_of(object, interned->code), attribute_of(object, interned->defaults),
            attribute_of(object, interned->keyword_defaults)};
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
