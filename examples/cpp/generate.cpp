// Continues a list of token ids:  generate FOLDER DEVICE[,DEVICE...] ID...
// A slash in place of a comma starts the next pipeline stage.

#include <algorithm>
#include <exception>
#include <iostream>
#include <shardwise/shardwise.hpp>
#include <sstream>

int main(int count, char** arguments) try {
  if (count < 4) {
    std::cerr << "usage: generate FOLDER DEVICE[,DEVICE...] ID...\n";
    return 2;
  }
  shardwise::LoadOptions options;
  options.devices.clear();
  std::string names = arguments[2];
  options.pp = 1 + static_cast<int>(std::count(names.begin(), names.end(), '/'));
  std::replace(names.begin(), names.end(), '/', ',');
  std::istringstream devices(names);
  for (std::string name; std::getline(devices, name, ',');) options.devices.push_back(name);
  std::vector<std::int32_t> prompt;
  for (int index = 3; index < count; ++index) prompt.push_back(std::stoi(arguments[index]));

  const shardwise::Model model(arguments[1], options);
  for (const std::int32_t token : model.generate(prompt, {.max_new_tokens = 16})) std::cout << token << ' ';
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
