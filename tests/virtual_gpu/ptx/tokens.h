// PTX text as words and punctuation. A word keeps its dots, as in `ld.global.f32` and `%tid.x`.
#pragma once
#include <cctype>

#include "program.h"

namespace ptx {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest(text) { next(); }

  std::string_view peek() const { return token; }  // empty at the end

  std::string_view next() {
    const std::string_view taken = token;
    skip_blanks();
    size_t length = 0;
    while (length < rest.size() && is_letter(rest[length]))
      length += 1 + 2 * rest.substr(length + 1).starts_with("::");
    if (!length && !rest.empty()) length = rest[0] == '"' ? rest.find('"', 1) + 1 : 1;
    token = rest.substr(0, length);
    rest.remove_prefix(token.size());
    if (started && taken.empty()) fail("more text");
    started = true;
    return taken;
  }

  bool accept(std::string_view wanted) { return token == wanted && (next(), true); }

  void expect(std::string_view wanted) {
    if (!accept(wanted)) fail(wanted);
  }

  void skip_line() {
    rest.remove_prefix(std::min(rest.find('\n'), rest.size()));
    next();
  }

  [[noreturn]] void fail(std::string_view wanted) const {
    throw Fault{Fault::bad_instruction, "expected " + std::string(wanted) + " before `" +
                                            std::string(token) + std::string(rest.substr(0, 60)) +
                                            "`"};
  }

 private:
  static bool is_letter(char c) {
    return std::isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.';
  }

  void skip_blanks() {
    const auto skip_past = [&](std::string_view end) {
      const size_t found = rest.find(end);
      rest.remove_prefix(found == rest.npos ? rest.size() : found + end.size());
    };
    while (!rest.empty())
      if (std::isspace(rest[0])) rest.remove_prefix(1);
      else if (rest.starts_with("//")) skip_past("\n");
      else if (rest.starts_with("/*")) skip_past("*/");
      else break;
  }

  std::string_view rest, token;
  bool started = false;
};

}  // namespace ptx
