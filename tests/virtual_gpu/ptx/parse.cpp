// From PTX text to a program: declarations get their memory, and names their registers.
#include <cstring>
#include <deque>
#include <unordered_map>

#include "statement.h"
#include "tokens.h"

namespace ptx {
namespace {

struct Symbol {
  Register holder;
  bool is_predicate = false, is_kernel_parameter = false;
};

// What one pair of braces declares.
struct Scope {
  const Scope* outer;
  std::unordered_map<std::string_view, Symbol> symbols = {};
  std::map<std::string_view, bool> families = {};  // %r of `.reg .b32 %r<9>`, and if of predicates
  std::map<std::string_view, std::vector<std::string_view>> tables = {};  // of labels
  std::map<std::string_view, u32> labels = {};

  std::vector<u32> places(std::string_view name) const {
    if (labels.count(name)) return {labels.at(name)};
    if (!tables.count(name)) return outer ? outer->places(name) : std::vector<u32>{};
    std::vector<u32> found;
    for (std::string_view label : tables.at(name)) found.push_back(places(label).at(0));
    return found;
  }
};

struct Variable {
  std::string_view name;
  u64 item = 1, count = 1, alignment = 0;
};

template <class T> u64 reserve(T& used, const Variable& variable) {
  const u64 alignment = variable.alignment ? variable.alignment : variable.item;
  const u64 start = (used + alignment - 1) / alignment * alignment;
  used = start + variable.item * variable.count;
  return start;
}

Instruction decode(Statement s) {
  static const Decoders FOR_FLOATS = float_decoders();
  static const Decoders OTHERS = [] {
    Decoders all;
    for (auto family : {integer_decoders, conversion_decoders, memory_decoders, control_decoders,
                        collective_decoders, tensor_decoders})
      all.merge(family());
    return all;
  }();
  const Decoders& family = s.is_float() && FOR_FLOATS.count(s.opcode) ? FOR_FLOATS : OTHERS;
  try {
    if (const auto decoder = family.find(s.opcode); decoder != family.end()) {
      Instruction instruction = decoder->second(s);
      if (s.modifiers.empty()) return instruction;
    }
  } catch (Unknown) {
  }
  // Libraries' kernels hold instructions that never run, such as the calls of a failed assertion.
  return acting([](Warp&, Mask) { throw Fault{Fault::bad_instruction, "an unknown instruction"}; });
}

class Parser {
 public:
  explicit Parser(Program& program) : program(program), tokens(program.source) {
    scope->symbols = {{"_", {SINK}},
                      {"%laneid", {LANE}},
                      {"%lanemask_lt", {LANES_BELOW}},
                      {"%dynamic_smem_size", {DYNAMIC_BYTES}},
                      {"WARP_SZ", {constant(LANES)}}};
    Register next = TID;
    for (const char* name :
         {"%tid.x", "%tid.y", "%tid.z", "%ntid.x", "%ntid.y", "%ntid.z", "%ctaid.x", "%ctaid.y",
          "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z"})
      scope->symbols[name] = {next++};
    while (!tokens.peek().empty()) directive();
    for (Pending& pending : statements) finish(pending);
  }

 private:
  // Statements are decoded last, when every label and function is known.
  struct Pending {
    Statement statement;
    const Scope* scope;
    Operand guard;
  };

  void finish(Pending& pending) {
    for (Operand& operand : pending.statement.operands)
      if (!operand.name.empty()) operand.places = pending.scope->places(operand.name);
    Instruction& instruction = program.code.emplace_back(decode(std::move(pending.statement)));
    instruction.guard = pending.guard.registers.at(0),
    instruction.guard_negated = pending.guard.negated;
  }

  void directive() {
    const std::string_view word = tokens.peek();
    if (word == ".version" || word == ".address_size" || word == ".file" || word == ".loc")
      return tokens.skip_line();
    tokens.next();
    if (word == ".target")
      program.capability = std::atoi(tokens.peek().data() + 3), tokens.skip_line();
    else if (word == ".entry" || word == ".func") function(word == ".entry");
    else if (word == ".reg") registers();
    else if (word == ".pragma")
      while (tokens.next() != ";") {
      }
    else if (word == ".section")
      while (tokens.next() != "}") {
      }
    else if (word == ".shared") shared_variable();
    else if (word == ".global" || word == ".const") module_variable();
    else if (word == ".local" || word == ".param") local_variable(variable()), tokens.expect(";");
    else if (word != ".visible" && word != ".weak" && word != ".extern" && word != ".common")
      tokens.fail("a known directive");
  }

  void function(bool is_kernel) {
    open_scope();
    Function found;
    if (!is_kernel) found.results = parameters(false), found.return_to = program.registers++;
    const std::string_view name = tokens.next();
    found.parameters = parameters(is_kernel);
    while (tokens.peek() != "{" && tokens.peek() != ";")
      if (const std::string_view word = tokens.next(); word == ".maxntid" || word == ".reqntid")
        for (found.most_threads = number(); tokens.accept(",");) found.most_threads *= number();
    if (!tokens.accept(";")) {
      found.start = statements.size();
      within = &(program.functions[name] = found);
      const u32 common_bytes = shared_bytes;
      body();
      program.functions[name].static_shared_bytes = shared_bytes;
      if (is_kernel) shared_bytes = common_bytes;  // no other kernel sees this one's variables
      add({&program, within, 0, "ret"}, {{ALWAYS}}, "ret");
    }
    close_scope();
  }

  std::vector<Slot> parameters(bool of_kernel) {
    std::vector<Slot> slots;
    if (!tokens.accept("(")) return slots;
    for (u64 used = 0; !tokens.accept(")"); tokens.accept(",")) {
      tokens.expect(".param");
      const Variable found = variable();
      const u64 address = of_kernel
                              ? define(found, window(Space::parameters) + reserve(used, found))
                              : local_variable(found);
      slots.push_back({address, found.item * found.count});
    }
    return slots;
  }

  void body() {
    tokens.expect("{");
    open_scope();
    while (!tokens.accept("}"))
      if (tokens.peek() == "{") body();
      else if (tokens.peek().starts_with('.')) directive();
      else statement();
    close_scope();
  }

  void registers() {
    bool are_predicates = false;
    while (tokens.peek().starts_with('.')) are_predicates |= tokens.next() == ".pred";
    do {
      const std::string_view name = tokens.next();
      if (tokens.accept("<")) scope->families[name] = are_predicates, number(), tokens.expect(">");
      else scope->symbols[name] = {program.registers++, are_predicates};
    } while (tokens.accept(","));
    tokens.expect(";");
  }

  Variable variable() {
    Variable found;
    for (bool pointee = false; tokens.peek().starts_with('.');) {
      const std::string_view word = tokens.next().substr(1);
      pointee |= word == "ptr";
      if (const auto type = type_named(word)) found.item = type->bytes();
      if (word != "align") continue;
      if (const u64 alignment = number(); !pointee) found.alignment = alignment;
    }
    found.name = tokens.next();
    for (; tokens.accept("["); tokens.expect("]"))
      found.count *= tokens.peek() == "]" ? 0 : number();
    return found;
  }

  u64 define(const Variable& variable, u64 address) {
    scope->symbols[variable.name] = {constant(address), false,
                                     address >> SPACE_SHIFT == u64(Space::parameters)};
    return address;
  }

  u64 local_variable(const Variable& found) {
    return define(found, window(Space::local) + reserve(program.local_bytes, found));
  }

  void shared_variable() {
    const Variable found = variable();
    define(found, found.count ? STATIC_SHARED + reserve(shared_bytes, found) : DYNAMIC_SHARED);
    tokens.expect(";");
  }

  void module_variable() {
    const Variable found = variable();
    u64 used = program.variables.size(), at = reserve(used, found);
    program.variables.resize(used);
    define(found, window(Space::variables) + at);
    while (!tokens.accept(";"))
      if (tokens.peek() == "-" || std::isdigit(tokens.peek()[0])) {
        const u64 value = number();
        if (at + found.item > used) tokens.fail("fewer values");
        std::memcpy(&program.variables[at], &value, found.item);
        at += found.item;
      } else if (tokens.next().find_first_of("={},") != 0) {
        tokens.fail("a number");
      }
  }

  void statement() {
    const char* const start = tokens.peek().data();
    const Operand guard = tokens.accept("@") ? operand() : Operand{{ALWAYS}};
    std::string_view words = tokens.next();
    if (tokens.accept(":")) return label(words);
    Statement s{&program, within, 0, words.substr(0, words.find('.'))};
    for (size_t dot; (dot = words.find('.')) != words.npos;) {
      words.remove_prefix(dot + 1);
      s.modifiers.push_back(words.substr(0, words.find('.')));
    }
    for (; tokens.peek() != ";"; tokens.accept(",")) s.operands.push_back(operand());
    const std::string_view text(start, tokens.next().data() - start);
    add(s, guard, text);
    if (s.opcode == "call") s.opcode = "after call", add(s, guard, text);
  }

  void add(Statement s, Operand guard, std::string_view text) {
    s.at = statements.size();
    statements.push_back({std::move(s), scope, std::move(guard)});
    program.text.push_back(text);
  }

  void label(std::string_view name) {
    if (!tokens.accept(".branchtargets")) return void(scope->labels[name] = statements.size());
    for (; !tokens.accept(";"); tokens.accept(",")) scope->tables[name].push_back(tokens.next());
  }

  Operand operand() {
    Operand found;
    found.negated = tokens.accept("!");
    if (tokens.accept("{") || tokens.accept("(")) {
      for (; !tokens.accept("}") && !tokens.accept(")"); tokens.accept(",")) value(found);
    } else if (tokens.accept("[")) {
      value(found);
      if (tokens.accept("+") || tokens.peek() == "-") found.offset = number();
      tokens.expect("]");
    } else {
      do value(found);
      while (tokens.accept("|"));
    }
    return found;
  }

  void value(Operand& operand) {
    const std::string_view word = tokens.peek();
    if (word == "-" || std::isdigit(word[0]))
      return operand.registers.push_back(constant(number()));
    tokens.next();
    const Symbol* const symbol = look_up(word);
    if (!symbol) return void(operand.name = word);
    operand.registers.push_back(symbol->holder);
    operand.is_predicate = symbol->is_predicate;
    operand.is_kernel_parameter = symbol->is_kernel_parameter;
  }

  // A member of a family gets its register on first use: compilers leave many unused.
  const Symbol* look_up(std::string_view name) {
    const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto open = open_scopes.rbegin(); open != open_scopes.rend(); ++open) {
      Scope& within = **open;
      if (const auto found = within.symbols.find(name); found != within.symbols.end())
        return &found->second;
      if (within.families.count(stem))
        return &(within.symbols[name] = {program.registers++, within.families[stem]});
    }
    return nullptr;
  }

  // 0f and 0d give a float's bits.
  u64 number() {
    const bool negative = tokens.accept("-");
    const std::string_view word = tokens.peek();
    const bool is_float = word.size() > 2 && std::strchr("fFdD", word[1]);
    char* end;
    const u64 value = std::strtoull(word.data() + 2 * is_float, &end, is_float ? 16 : 0);
    if (end + (*end == 'U') != word.data() + word.size() || (negative && is_float))
      tokens.fail("an integer, or a float's bits");
    tokens.next();
    return negative ? -value : value;
  }

  Register constant(u64 value) {
    const auto [place, is_new] = program.constants.try_emplace(value, program.registers);
    program.registers += is_new;
    return place->second;
  }

  void open_scope() { open_scopes.push_back(scope = &scopes.emplace_back(Scope{scope})); }
  void close_scope() { open_scopes.pop_back(), scope = open_scopes.back(); }

  Program& program;
  Tokens tokens;
  std::deque<Scope> scopes{Scope{nullptr}};
  Scope* scope = &scopes.front();
  std::vector<Scope*> open_scopes{scope};
  const Function* within = nullptr;
  u32 shared_bytes = 0;
  std::vector<Pending> statements;
};

}  // namespace

Program::Program(std::string ptx) : source(std::move(ptx)) { Parser{*this}; }

}  // namespace ptx
