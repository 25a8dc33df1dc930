// Continues a list of token ids:  generate FOLDER DEVICE[,DEVICE...] ID...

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
  std::istringstream devices(arguments[2]);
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
