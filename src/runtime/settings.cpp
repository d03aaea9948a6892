#include "runtime/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>

#include "core/error.h"
#include "passes/optimisations.h"

namespace weft {
namespace {

std::string as_word(std::string_view typed) {
  constexpr std::string_view kSpaces = " \t\r\n";
  typed.remove_prefix(std::min(typed.find_first_not_of(kSpaces), typed.size()));
  std::string word(typed.substr(0, typed.find_last_not_of(kSpaces) + 1));
  for (char& letter : word) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return word;
}

}  // namespace

std::string_view setting(const char* variable) {
  const char* const value = std::getenv(variable);
  return value != nullptr ? value : "";
}

std::string word_setting(const char* variable) { return as_word(setting(variable)); }

std::vector<std::string> listed_names(std::string_view list) {
  std::vector<std::string> names;
  while (!as_word(list).empty()) {
    const size_t end = std::min(list.find(','), list.size());
    names.push_back(as_word(list.substr(0, end)));
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return names;
}

Optimisations disabled_optimisations() {
  const std::string winograd = word_setting("WEFT_WINOGRAD");
  check(winograd.empty() || winograd == "0" || winograd == "1", "WEFT_WINOGRAD: got '", winograd, "', expected 0 or 1");
  Optimisations disabled = winograd == "0" ? Optimisations{}.with(Optimisation::Winograd) : Optimisations{};
  for (const std::string& name : listed_names(setting("WEFT_DISABLE"))) {
    const auto* const found = std::ranges::find(kOptimisationNames, name);
    if (found != kOptimisationNames.end()) {
      disabled = disabled.with(static_cast<Optimisation>(found - kOptimisationNames.begin()));
    } else if (name == "all") {
      disabled = kAllOptimisations;
    } else {
      std::string known;
      for (const std::string_view other : kOptimisationNames) known += text(other, ", ");
      fail(ErrorKind::Value, "WEFT_DISABLE: got '", name, "', expected some of ", known, "or all");
    }
  }
  return disabled;
}

int64_t megabytes_setting(const char* variable, int64_t default_megabytes) {
  constexpr int64_t kMostMegabytes = int64_t{1} << 30;
  const std::string digits = word_setting(variable);
  int64_t megabytes = default_megabytes;
  if (!digits.empty()) {
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), megabytes);
    check(error == std::errc{} && end == digits.data() + digits.size() && megabytes >= 0 && megabytes <= kMostMegabytes,
          "got ", variable, "='", setting(variable), "', expected a whole number of megabytes from 0 to ",
          kMostMegabytes);
  }
  return megabytes << 20;
}

}  // namespace weft
