// Tells in microseconds whether any of thousands of Python objects has changed.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <span>
#include <vector>

namespace weft::python {

namespace nb = nanobind;

// It holds no references, so that it is in no cycle that the collector cannot see. The caller keeps each container
// alive, and each object that was in a watched place.
class Watch {
 public:
  Watch();

  // A dict, a list or a cell. Of a dict it watches which keys there are, and the values of `keys`, or of all if None.
  void add(nb::handle container, nb::handle keys);
  // The number of the first container that may have changed, or -1.
  int64_t first_change() const;

  // Watches an object's class and which dict holds its attributes, or a function's code and defaults. Gives those.
  nb::list add_object(nb::handle object);
  bool has_an_object_changed() const;

 private:
  struct Item {
    Py_ssize_t position;  // where PyDict_Next finds it
    PyObject* key;
    PyObject* value;  // null if any will do
  };

  struct Container {
    PyObject* object;
    Py_ssize_t size;
    size_t end;  // of its items
    uint64_t version;
  };

  using Fields = std::array<PyObject*, 3>;

  static Fields fields_of(PyObject* object);
  static bool is_unchanged(const Container& container, std::span<const Item> items);

  std::vector<Container> containers_;
  std::vector<Item> items_;
  std::vector<std::pair<PyObject*, Fields>> objects_;
};

}  // namespace weft::python
